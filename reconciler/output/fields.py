"""What the JSON outputs share."""

from typing import Annotated

from pydantic import AfterValidator

from reconciler.base.text import encodable

Text = Annotated[str, AfterValidator(encodable)]
