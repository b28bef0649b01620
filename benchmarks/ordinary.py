"""What people really run, as a multiple of the plainest case: `python -m benchmarks.ordinary`.

States have 17 numbers and actions 6. The rows with a limit come first, and then their neighbours.
"""

from functools import partial

from . import ratios
from .pairs import batches, endings, observations, pushes, saving
from .pairs.pushes import Form, Route
from .ratios import Row

#: Each form of values, and the limit for one push of them.
FORMS = {
    "float64 and numpy scalars into float32": (Form(pushes.numpy_scalars, "float64"), 1.5),
    "a dict of three arrays": (Form(parts=True), 2),
    "CPU tensors": (Form(pushes.tensors), 5),
    "through a Trajectory with Normalize": (Form(normalize=True), 3),
    "strided arrays": (Form(pushes.strided), None),
}
RARER_FORMS = {
    "CPU tensors beside Python scalars": Form(pushes.tensors_and_scalars),
    "lists": Form(pushes.lists),
    "float32 into float16": Form(stored="float16"),
    "float32 into float64": Form(stored="float64"),
    "int64 into int32": Form(given="int64", stored="int32"),
    "int64 into uint8": Form(given="int64", stored="uint8"),
    "uint8 into float32": Form(given="uint8"),
}
ROUTES = {"num_envs=64:": Route(num_envs=64), "extend by 200:": Route(extend=True)}
PLAIN, WITHOUT, BY_HAND = "plain push", "without it", "by hand"
NONE_ENDS = "when none does"

ROWS = [
    *(
        Row(f"push {name}", PLAIN, partial(pushes.beside_plain, form, Route()), most)
        for name, (form, most) in FORMS.items()
    ),
    Row("a step of Record", PLAIN, partial(pushes.recording, None), 2.5),
    Row("3-step batch of 32 with ToDevice", WITHOUT, partial(batches.to_device, 32), 2),
    Row("3-step batch of 256 with Normalize", WITHOUT, partial(batches.normalized, 256), 1.6),
    Row(
        "3-step batch of 256 from 16,384 streams",
        "from one",
        partial(batches.from_streams, 16_384),
        1.5,
    ),
    Row("256 stacks with RandomShift(4)", WITHOUT, partial(batches.shifted, 256), 1.5),
    Row("padded() on 64 windows of 16, with the sampling", "the sampling", batches.padded, 2.5),
    Row(
        "gather 256 keys with batch_size=32",
        "with batch_size=256",
        partial(batches.gathered, 256),
        1.5,
    ),
    Row("two 3-step batches of 128, and concatenate", "one of 256", batches.joined, 3),
    Row("Record, 4,096 episodes ending", NONE_ENDS, endings.all_end, 2),
    Row(
        "Record, 4,096 episodes ending, tensors",
        NONE_ENDS,
        partial(endings.all_end, tensors=True),
        2,
    ),
    Row(
        "Record, 4,096 episodes ending, final_obs of objects",
        NONE_ENDS,
        partial(endings.all_end, objects=True),
    ),
    Row("saving 200 traces in 4,096 streams", "in one", partial(saving.in_streams, 200, 4096), 3),
    *(
        Row(f"push {name}", PLAIN, partial(pushes.beside_plain, form, Route()))
        for name, form in RARER_FORMS.items()
    ),
    *(
        Row(f"{way} {name}", "plain values", partial(pushes.beside_plain, form, route))
        for way, route in ROUTES.items()
        for name, (form, _) in FORMS.items()
    ),
    Row("num_envs=64: Record", "plain values", partial(pushes.recording, 64)),
    Row("256 stacks with RandomCrop(76)", WITHOUT, partial(batches.cropped, 256)),
    Row("32 stacks with ScaleImage", WITHOUT, partial(batches.scaled, 32)),
    Row("256 stacks with ScaleImage", WITHOUT, partial(batches.scaled, 256)),
    Row("observation with Normalize", BY_HAND, observations.normalized),
    Row("observation with ToDevice", BY_HAND, observations.to_device),
    Row("observation with RandomCrop and ScaleImage", BY_HAND, observations.cropped_and_scaled),
    Row("lambda_returns on 64 windows of 16, with the sampling", "the sampling", batches.returns),
    Row(
        "gather a new number of keys each time",
        "always batch_size",
        partial(batches.gathered, *range(224, 256)),
    ),
]

if __name__ == "__main__":
    ratios.main(__doc__, sorted(ROWS, key=lambda row: row.most is None))
