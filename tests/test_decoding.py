import math

import pytest
import torch
import torch.nn.functional as F
from exact_attention import dense, error
from hypothesis import given
from hypothesis import strategies as st
from support import floats, small_scratch
from torch._subclasses import FakeTensorMode
from weights import DEVICES

import comfy_kitchen as ck
from comfy_kitchen.int8_decode import Int8DecodeCache

on_each_device = pytest.mark.parametrize("device", DEVICES)


def by_row(x):
    return x.transpose(1, 2).flatten(2)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@on_each_device
@given(
    lengths=st.tuples(st.integers(-1, 45), st.integers(5, 40)),
    rows=st.integers(1, 5),
    causal=st.booleans(),
    dtype=floats,
    scratch=st.sampled_from([5000, 1 << 20]),
)
def test_unused_slots_count_for_nothing(device, lengths, rows, causal, dtype, scratch):
    q, (k, v) = (
        torch.randn(2, 6, rows, 16, device=device).to(dtype),
        torch.randn(2, 2, 2, 40, 16, device=device).to(dtype),
    )
    used, slots = ints(lengths, device), torch.arange(40, device=device)
    ends = used.clamp(0, 40).view(2, 1, 1, 1) - causal * torch.arange(rows - 1, -1, -1, device=device)[:, None]
    want, scores = dense(q, k, v, attn_mask=slots < ends), q.double() @ k.double().repeat_interleave(3, 1).mT / 4
    k, v = (x.masked_fill((slots >= used[:, None])[:, None, :, None], math.nan) for x in (k, v))
    with small_scratch(scratch):
        out, lse = ck.flash_attention_decode_gqa(q, k, v, used, True, causal)
        last = ck.flash_attention_decode(*(x.transpose(1, 2) for x in (q[:, :, -1:], k, v)), used)
    assert out.dtype == last.dtype == dtype
    assert max(error(out, by_row(want)), error(last, want[:, :, -1:].transpose(1, 2))) < max(
        torch.finfo(dtype).eps, 1e-5
    )
    torch.testing.assert_close(lse, scores.masked_fill(slots >= ends, -math.inf).logsumexp(3).float())


@pytest.mark.parametrize("cached", [0, 9])
@pytest.mark.parametrize("rows", [3, 32])
def test_a_merge_adds_the_steps_own_keys(cached, rows):
    q, (k, v) = torch.randn(2, 4, rows, 8), torch.randn(2, 2, 2, cached + rows, 8)
    before = ck.flash_attention_decode_gqa(q, k, v, ints([cached] * 2), True, False)
    own, merged = (q, k[:, :, cached:], v[:, :, cached:]), torch.empty_like(before[0])
    tree = (torch.rand(rows, rows) > 0.5) | torch.eye(rows, dtype=torch.bool)
    for visible, merge, mask in [
        (tree, ck.flash_attention_decode_tree_merge, [(tree.long() << torch.arange(rows)).sum(1).int()]),
        (torch.ones_like(tree).tril(), ck.flash_attention_decode_step_merge, []),
    ]:
        assert merge(*before, *own, *mask, merged) is merged
        assert error(merged, by_row(dense(q, k, v, attn_mask=F.pad(visible, (cached, 0), value=True)))) < 1e-5


@on_each_device
def test_the_int8_cache_grows_through_a_ring_and_rolls_back(device):
    q, (k, v) = torch.randn(1, 4, 2, 256, device=device), torch.randn(2, 1, 2, 2000, 256, device=device)
    k += 40 * torch.randn(256, device=device)
    cache, length = Int8DecodeCache(1, 2, 2000, device), torch.zeros(1, dtype=torch.int64, device=device)
    out, lse = cache.attend(q, length)
    assert not out.any()
    assert (lse == -math.inf).all()
    for end in (1, 600, 1100, 1537, 1530, 2000):
        rows = torch.arange(max(0, end - 1024), end, device=device)
        rings = [x.new_full((1, 2, 1536, 256), math.nan).index_copy_(2, rows % 1536, x[:, :, rows]) for x in (k, v)]
        cache.update(*rings, length.fill_(end), initialize=end <= 600)
        out, lse = cache.attend(q, length)
        assert error(out, by_row(dense(q, k[:, :, :end], v[:, :, :end]))) < 0.02
        torch.testing.assert_close(
            lse, (q @ k[:, :, :end].repeat_interleave(2, 1).mT / 16).logsumexp(3), rtol=0, atol=0.01
        )


class Net:
    """A DeltaNet layer with 2 heads of keys of 4 channels, and 4 heads of values of 3."""

    def __init__(self, device="cpu", taps=4):
        def randn(*shape):
            return torch.randn(shape, device=device)

        self.randn, self.conv = randn, (randn(28, 1, taps), randn(28))
        self.gates, self.norm = (randn(4, 5), randn(4, 5), randn(4), -randn(4).abs()), randn(3)
        self.conv_state, self.state = randn(2, 28, taps - 1), randn(2, 4, 4, 3)

    def tokens(self, count):
        return self.randn(2, count, 28), self.randn(2, count, 5), self.randn(2, count, 12)

    def arguments(self, x, z, state):
        return x, *self.gates, state, 8, 2, 0.5, z, self.norm, 1e-6

    def by_formula(self, states, proj, x, z):
        """One token. Gives its result and the states after it."""
        window, (w_a, w_b, dt_bias, g_decay) = torch.cat([states[0], proj[..., None]], 2), self.gates
        q, k, v = F.silu((window * self.conv[0][:, 0]).sum(2) + self.conv[1]).split([8, 8, 12], 1)
        q, k = (F.normalize(y.view(2, 2, 4), dim=2).repeat_interleave(2, 1) for y in (q, k))
        matrix = states[1] * (g_decay * F.softplus(x @ w_a.t() + dt_bias)).exp()[..., None, None]
        surprise = (x @ w_b.t()).sigmoid()[..., None] * (v.reshape(2, 4, 3) - torch.einsum("bhk,bhkv->bhv", k, matrix))
        matrix = matrix + k[..., None] * surprise[:, :, None]
        out = F.rms_norm(torch.einsum("bhk,bhkv->bhv", 0.5 * q, matrix), (3,), self.norm, 1e-6)
        return out * F.silu(z.view(2, 4, 3)), (window[..., 1:], matrix)

    def deferred(self, buffers, ctl, proj, x, z):
        ck.deltanet_conv_step_deferred(proj, self.conv_state, *self.conv, buffers[1], buffers[0], ctl)
        return ck.gated_delta_decode_deferred(*self.arguments(x, z, self.state), buffers[0], *buffers[2:], ctl)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


@on_each_device
@pytest.mark.parametrize(("steps", "taps"), [(1, 4), (5, 2), (11, 8)])
def test_the_immediate_form(device, steps, taps):
    net = Net(device, taps)
    (proj, x, z), states = net.tokens(steps), (net.conv_state.clone(), net.state.clone())
    snapshots = [state.new_full((steps, *state.shape), 77) for state in states]
    mixed = ck.deltanet_conv_step(proj, net.conv_state, *net.conv, snapshots[0])
    out = ck.gated_delta_decode_fused(mixed, *net.arguments(x, z, net.state), snapshots[1])
    for step in range(steps):
        want, states = net.by_formula(states, proj[:, step], x[:, step], z[:, step])
        found = (net.conv_state, net.state) if step == steps - 1 else tuple(kept[step] for kept in snapshots)
        assert_close((out[:, step], found), (want, states))
    assert all((kept[-1] == 77).all() for kept in snapshots)


def control(step, accepted, parents, program):
    parts = (word for part in (accepted, parents, program) for word in [*part, *[0] * 16][:16])
    return [len(accepted), step % 2, *parts]


@on_each_device
def test_the_deferred_form_commits_only_what_was_accepted(device):
    net = Net(device)
    buffers = [buffer.fill_(math.nan) for buffer in ck.gated_delta_deferred_buffers(2, 28, 4, 2, torch.float32, device)]
    after = {-1: (net.conv_state.clone(), net.state.clone())}
    for step, (accepted, parents, program) in enumerate(
        [
            ([], [-1, 0, 0, 1, 1], [32, 2, 33, 3, 4]),
            ([0, 1, 4], range(-1, 15), range(32, 48)),
            (range(16), [-1], [32]),
            ([], [-1, 0], [32, 33]),
        ]
    ):
        after, tokens = {-1: after[[-1, *accepted][-1]]}, net.tokens(len(parents))
        out = net.deferred(buffers, ints(control(step, accepted, parents, program), device), *tokens)
        assert_close((net.conv_state, net.state), after[-1])
        for row, parent in enumerate(parents):
            want, after[row] = net.by_formula(after[parent], *(tensor[:, row] for tensor in tokens))
            assert_close(out[:, row], want)


def test_no_step_reads_a_value_on_the_host():
    """Fake tensors have none."""
    with FakeTensorMode():
        net, q, lengths = Net(), torch.randn(2, 2, 3, 256), torch.empty(3, dtype=torch.int32)
        buffers = ck.gated_delta_deferred_buffers(2, 28, 4, 2, torch.float32, "cpu")
        assert net.deferred(buffers, lengths.new_empty(ck.gated_delta_ctl_ints), *net.tokens(3)).shape == (2, 3, 4, 3)
        out, lse = ck.flash_attention_decode_gqa(q, q, q, lengths[:2], True)
        ck.flash_attention_decode_tree_merge(out, lse, q, q, q, lengths, out)
        cache = Int8DecodeCache(2, 2, 600, "cpu")
        cache.update(q, q, lengths[:1])
        assert cache.attend(q, lengths[:1])[0].shape == out.shape


def test_bad_arguments_are_named_and_change_no_state():
    net, q, one = Net(), torch.ones(2, 4, 1, 8), ints([1])
    (proj, x, z), before = net.tokens(3), (net.conv_state.clone(), net.state.clone())
    buffers, mixed = ck.gated_delta_deferred_buffers(2, 28, 4, 2, torch.float32, "cpu"), proj.mT
    for name, call in [
        ("kv_lengths", lambda: ck.flash_attention_decode_gqa(q, q, q, one)),
        ("k", lambda: ck.flash_attention_decode_gqa(q, q[:, :3], q[:, :3], one)),
        ("v", lambda: ck.flash_attention_decode_gqa(q, q, q.half(), one)),
        ("q", lambda: ck.flash_attention_decode(q, q, q, one)),
        ("capacity", lambda: Int8DecodeCache(1, 1, 0, "cpu")),
        ("key", lambda: Int8DecodeCache(2, 4, 9, "cpu").update(q, q, one)),
        ("conv_w", lambda: ck.deltanet_conv_step(proj, net.conv_state, net.conv[0][..., 1:])),
        ("snapshots", lambda: ck.deltanet_conv_step(proj, net.conv_state, *net.conv, net.conv_state[None])),
        ("z", lambda: ck.gated_delta_decode_fused(mixed, *net.arguments(x, x, net.state))),
        ("state", lambda: ck.gated_delta_decode_fused(mixed, *net.arguments(x, z, net.state.half()))),
        ("ctl", lambda: net.deferred(buffers, one, proj, x, z)),
        ("proj", lambda: net.deferred(buffers, one.repeat(50), *net.tokens(17))),
    ]:
        with pytest.raises((ValueError, ck.NoCapableBackendError), match=f"(^| ){name}: "):
            call()
    assert all(map(torch.equal, before, (net.conv_state, net.state)))
