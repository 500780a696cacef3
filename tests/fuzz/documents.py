"""Files whose syntax a library reads, or that have hardly any. Each starts from one sample."""

from reconciler.sources import bundle, checkpoint, driver, nodefiles
from tests.workbench import files

from . import mutate

CHECKPOINT = files.checkpoint(files.entry("u", ["GPU-a"], files.response("GPU-a", ["/m"], ["/dev/nvidia0"])))
SPEC = files.spec(
    "/c", ["CUDA_VERSION=1"], True, devices={"/dev/nvidia0": "195:0"}, mounts=[("/a", "/dev/nvidia1")]
)


def _from_sample(parse, sample, mutation):
    def make(random):
        if random.random() < 0.05:
            return sample.encode(), sample
        return random.choice((mutation, mutate.of_bytes))(random, sample.encode()), None

    def check(data, text):
        found = parse(data.decode(errors="replace"))
        assert text is None or (found and found == parse(text))

    return make, check


PARSERS = {
    "checkpoint": _from_sample(checkpoint.parse, CHECKPOINT, mutate.of_json),
    "spec": _from_sample(bundle.parse, SPEC, mutate.of_json),
    "isolation": _from_sample(
        nodefiles.parse_isolation, '{"index": ["1", 2], "uuid": ["GPU-a"]}', mutate.of_json
    ),
    "majors": _from_sample(driver.parse_devices, "Character devices:\n195 nvidia\n", mutate.of_words),
    "information": _from_sample(
        lambda text: driver.parse_information("0", text),
        "GPU UUID: GPU-a\nDevice Minor: 1\n",
        mutate.of_words,
    ),
}
