import io

import numpy as np
import pytest
from PIL import Image

import prefetch
from prefetch import ArrayDataset, Collate, DataLoader


def test_a_list_of_images_has_one_row_for_each_image():
    images = [Image.new("RGB", (3, 4), (i, i, i)) for i in range(2)]
    sharded = prefetch.shard({"image": images, "clip": [images, images]}, 2)
    assert sharded["image"].shape == (2, 1, 4, 3, 3) and sharded["clip"].shape == (2, 1, 2, 4, 3, 3)
    assert sharded["image"][:, 0, 0, 0, 0].tolist() == [0, 1]
    assert prefetch.pad_and_mask({"image": images}, 3)["mask"].tolist() == [1, 1, 0]
    dataset = ArrayDataset({"image": images})
    assert len(dataset) == 2 and isinstance(dataset[1]["image"], Image.Image)
    assert next(iter(DataLoader(dataset, 2)))["image"].shape == (2, 4, 3, 3)
    assert [column.shape for column in Collate()([images] * 5)] == [(5, 4, 3, 3)] * 2
    for other in (Image.new("RGB", (3, 6)), None):
        with pytest.raises(ValueError, match=r"batch\['image'\] is a list of images.*row 2"):
            prefetch.shard({"image": [*images, other]}, 1)


class Jpegs:
    """Record 2 is cut short, which shows only when its pixels are asked for."""

    def __len__(self):
        return 4

    def __getitem__(self, i):
        pixels = np.random.default_rng(i).integers(0, 255, (64, 64, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        return {"i": i, "image": Image.open(io.BytesIO(file.getvalue()[: 900 if i == 2 else None]))}


def test_a_transform_that_draws_on_an_image_leaves_the_datasets_own():
    def brighten(image, _):
        image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
        return image

    loader = DataLoader([Image.new("L", (1, 1))], transform=brighten)
    assert [batch.item() for batch in loader.repeat(3)] == [1, 1, 1]


def by_hand(examples):
    return {key: np.stack([np.asarray(each[key]) for each in examples]) for key in examples[0]}


@pytest.mark.parametrize("collate_fn", [None, by_hand])
@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_skips_a_truncated_jpeg(collate_fn, workers):
    (batch,) = DataLoader(
        Jpegs(), 4, num_workers=workers, processes=False, collate_fn=collate_fn, max_errors=1
    )
    assert batch["i"].tolist() == [0, 1, 3] and batch["image"].shape == (3, 64, 64, 3)


@pytest.mark.parametrize(("one", "other"), [("RGBA", "CMYK"), ("L", "RGB")])
def test_images_of_two_modes_are_refused_by_name(one, other):
    images = [Image.new(mode, (2, 2)) for mode in (one, one, other)]
    examples = [{"image": image} for image in images]
    for call in (
        lambda: Collate()(examples),
        lambda: Collate({"image": "pad2d"})(examples),
        lambda: list(DataLoader(ArrayDataset({"image": images}), 3)),
        lambda: prefetch.shard({"image": images}, 1),
    ):
        with pytest.raises(ValueError, match=f"'image'.*mode {one} .* mode {other} .*convert"):
            call()


@pytest.mark.subprocess
def test_a_worker_process_has_pillows_two_settings(monkeypatch):
    def look(_):
        from PIL import Image, ImageFile

        return ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS

    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", None)
    assert list(prefetch.Pipeline([0]).map(look, processes=True)) == [(True, None)]
