"""What the JSON outputs share."""

from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from reconciler.base.text import encodable

Text = Annotated[str, AfterValidator(encodable)]


class Labelled:
    """A mixin for reports about a container. `label` is the name that tables show."""

    if TYPE_CHECKING:
        name: str
        namespace: str | None
        pod: str | None
        container: str | None

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}" if self.container else self.name
