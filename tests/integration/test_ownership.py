import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import prefetch
from prefetch import Pipeline
from prefetch._batch.ownership import snapshot


@pytest.mark.parametrize(
    "share",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x.detach(),
        lambda x: x.data,
        lambda x: x.numpy(),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.from_dlpack(x),
    ],
)
def test_a_tensor_that_is_reused_is_copied_however_its_memory_is_shared(share):
    def source():
        x = torch.zeros(3)
        for i in range(6):
            yield share(x.fill_(i))

    assert [int(x[0]) for x in list(Pipeline(source).prefetch(8))] == list(range(6))


def test_a_fresh_or_expanded_tensor_is_not_copied():
    box = [torch.ones(3)]
    address = box[0].data_ptr()
    assert snapshot(box).data_ptr() == address
    expanded = torch.ones(1).expand(10**12)
    assert snapshot([expanded]) is expanded


def test_images_that_are_drawn_on_or_show_a_reused_array_are_copied():
    def canvas():
        image = Image.new("L", (2, 2))
        for i in range(6):
            image.putpixel((0, 0), i)
            yield image

    def window():
        pixels = np.zeros((2, 2), np.uint8)
        for pixels[:] in range(6):
            yield Image.fromarray(pixels)

    def frames():
        first, *rest = (Image.new("L", (2, 2), i) for i in range(6))
        first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
        yield from ImageSequence.Iterator(Image.open(file))

    for source in (canvas, window, frames):
        assert [x.getpixel((0, 0)) for x in list(Pipeline(source).prefetch(8))] == list(range(6))


def test_an_image_that_is_not_decoded_yet_is_left_to_the_workers():
    Image.new("L", (2, 2)).save(file := io.BytesIO(), "JPEG")
    image = Image.open(file)
    assert snapshot([image]) is image and image.fp is not None


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("persistent", [False, True])
def test_torchs_iterator_goes_on_unless_its_loader_has_rewound_it(persistent):
    options = {"num_workers": 1, "persistent_workers": True} if persistent else {}
    loader = torch.utils.data.DataLoader(range(20), None, **options)
    iterator = iter(loader)
    with prefetch.py_prefetch(iterator) as stream:
        assert list(itertools.islice(stream, 3)) == [0, 1, 2]
    rest = list(prefetch.py_prefetch(iter(loader) if persistent else iterator))
    assert rest == list(range(0 if persistent else 3, 20))
