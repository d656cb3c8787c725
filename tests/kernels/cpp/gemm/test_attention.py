import pytest
import torch

from kexp.ops.attention import attention


@pytest.fixture
def kernel(kernel_for):
    torch.manual_seed(0)
    return kernel_for("attention")


def test_views_of_a_merged_projection_give_a_token_major_result(kernel):
    q, k, v = torch.randn(2, 37, 3, 4, 24).permute(2, 0, 3, 1, 4)
    got = kernel(q, k, v, None, True, None)
    torch.testing.assert_close(got, attention(q, k, v, None, True, None))
    assert got.transpose(1, 2).is_contiguous()
    assert kernel(q.contiguous(), k, v, None, True, None).is_contiguous()
    assert kernel(q.contiguous(), k, v, None, True, None, token_major=True).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("mask_shape", [(1, 1), (-1, 1), (3, 1, 600), (2, 1, -1, 600)])
def test_masks_broadcast_and_values_have_a_size_of_their_own(queries, mask_shape, kernel):
    q, k, v = torch.randn(2, 3, queries, 16), torch.randn(2, 3, 600, 16), torch.randn(2, 3, 600, 21)
    mask = torch.rand([queries if size == -1 else size for size in mask_shape]) < 0.7
    torch.testing.assert_close(kernel(q, k, v, mask, False, None), attention(q, k, v, mask, False, None))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("visible", [slice(0), slice(0, 5), slice(590, 600)])
def test_whole_blocks_of_hidden_keys_count_for_nothing(queries, visible, kernel):
    q, (k, v) = torch.randn(1, 2, queries, 16), torch.randn(2, 1, 2, 600, 16)
    mask = torch.zeros(queries, 600, dtype=torch.bool)
    mask[:, visible] = True
    torch.testing.assert_close(kernel(q, k, v, mask, False, None), attention(q, k, v, mask, False, None))


@pytest.mark.parametrize("queries", [1, 3, 200])
def test_threads_change_nothing(queries, kernel):
    q, (k, v) = torch.randn(2, 9, queries, 32), torch.randn(2, 2, 3, 500, 32)
    alone = kernel(q, k, v, None, False, None)
    torch.set_num_threads(5)
    assert kernel(q, k, v, None, False, None).equal(alone)


def test_what_does_not_fit_is_declined(kernel):
    q = torch.ones(2, 4, 5, 8)
    for arguments in [
        (q[0], q[0], q[0], None, False),
        (q, q[:, :3], q[:, :3], None, False),
        (q, q, q[:, :, :4], None, False),
        (q, q[:, :, :0], q[:, :, :0], None, False),
        (q, q, q, torch.ones(5, 4), False),
        (q, q, q, torch.ones(5, 5, dtype=torch.int64), False),
        (q, q, q, torch.ones(5, 5), True),
    ]:
        assert kernel(*arguments, None) is NotImplemented
