import pytest
import torch
from torchvision.transforms import functional

from fracbp.data.prepared import augment_images, draw_augmentations


@pytest.mark.parametrize(("crop", "flip"), [(0, True), (2, False), (3, True), (9, True)])
def test_augment_images_equals_torchvision(crop, flip):
    images = torch.rand(60, 3, 5, 8, generator=torch.Generator().manual_seed(0)) + 1
    choices = draw_augmentations(1, 2, 60, crop, flip)
    for image, actual, (top, left, flipped) in zip(
        images, augment_images(images, choices, crop), choices.tolist(), strict=True
    ):
        expected = functional.crop(functional.pad(image, [crop]), top, left, 5, 8)
        assert torch.equal(actual, functional.hflip(expected) if flipped else expected)


def test_choices_are_uniform_and_follow_from_seed_and_epoch_alone():
    state = torch.get_rng_state()
    choices = draw_augmentations(0, 0, 18_000, 1, True)
    combinations, counts = choices.unique(dim=0, return_counts=True)
    assert combinations.tolist() == [[t, left, f] for t in range(3) for left in range(3) for f in range(2)]
    assert (counts - 1000).abs().max() < 130
    assert torch.equal(choices, draw_augmentations(0, 0, 18_000, 1, True))
    assert not torch.equal(choices, draw_augmentations(0, 1, 18_000, 1, True))
    assert not torch.equal(choices, draw_augmentations(1, 0, 18_000, 1, True))
    assert not draw_augmentations(0, 0, 100, 0, False).any()
    assert torch.equal(state, torch.get_rng_state())


def test_augment_images_does_not_synchronize():
    images, choices = torch.empty(4, 3, 6, 6, device="meta"), draw_augmentations(0, 0, 4, 2, True).to("meta")
    assert augment_images(images, choices, 2).shape == images.shape


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_choices():
    images, choices = torch.rand(32, 3, 8, 8, device="cuda"), draw_augmentations(0, 0, 32, 2, True).cuda()
    augment_images(images, choices, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = augment_images(images, choices, 2)
    choices.copy_(draw_augmentations(0, 1, 32, 2, True))
    graph.replay()
    assert torch.equal(actual.cpu(), augment_images(images.cpu(), choices.cpu(), 2))
