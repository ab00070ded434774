"""ONNX Runtime's attention operators and its rotary embedding.

Between the steps here a tensor is `[batch, heads, tokens, head size]`.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from tvm_prep.rules.expansion import Call, Expansions
from tvm_prep.rules.microsoft.quantised import real_product
from tvm_prep.rules.rule import Replacement

EXPANSIONS = Expansions()
_COMMON = "num_heads scale mask_filter_value unidirectional"
_LOWEST = float(np.finfo(np.float32).min)
_SWAP = [0, 2, 1, 3]
_INT64 = ir.DataType.INT64


def _split_heads(call: Call, x: ir.Value, heads: int) -> ir.Value:
    split = call.op("Reshape", x, [0, 0, heads, call.length(x, 2) // heads])
    return call.op("Transpose", split, perm=_SWAP)


def _join_heads(call: Call, x: ir.Value) -> ir.Value:
    width = call.length(x, 1) * call.length(x, 3)
    return call.op("Reshape", call.op("Transpose", x, perm=_SWAP), [0, 0, width])


def _parts(call: Call, value: ir.Value | None, widths: list[int]) -> list[Any]:
    ends = np.cumsum(widths).tolist()
    bounds = zip([0, *ends], ends, strict=False)
    return [value and call.part(value, start, end, -1) for start, end in bounds]


def _scores(call: Call, query: ir.Value, key: ir.Value) -> ir.Value:
    products = call.op("MatMul", query, call.op("Transpose", key, perm=[0, 1, 3, 2]))
    return call.times(products, call.get("scale") or 1 / math.sqrt(call.length(query, 3)))


def _kept(call: Call, mask: ir.Value, batch: int | None, keys: ir.Value) -> ir.Value:
    """Which keys count, from any form of mask. The result broadcasts against the scores."""
    op, rank, mask = call.op, call.rank(mask), call.cast(mask, _INT64)
    if rank > 1:
        call.require(rank <= 3, "its mask has more than three axes")
        return op("Unsqueeze", op("Greater", mask, 0), [1, 2] if rank == 2 else [1])
    limits, length = op("Unsqueeze", mask, [1, 2, 3]), call.shape(mask)[0]
    if length == batch and (batch is not None or mask.shape == _batch_shape(call)):
        return op("Less", keys, limits)
    call.require(
        batch is not None and length == 2 * batch, "the length of its mask does not fit the batch"
    )
    assert batch is not None
    ends, starts = call.part(limits, 0, batch, 0), call.part(limits, batch, 2 * batch, 0)
    return op("And", op("Less", keys, ends), op("GreaterOrEqual", keys, starts))


def _batch_shape(call: Call) -> ir.Shape:
    first = call.node.inputs[0]
    assert first is not None and first.shape is not None
    return ir.Shape(first.shape[:1])


def _attend(
    call: Call,
    heads: list[ir.Value],
    past: list[Any],
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The result, and the keys and values with those of the past before them."""
    op, (query, key, value) = call.op, heads
    if past[0] is not None:
        key, value = (op("Concat", *pair, axis=2) for pair in zip(past, heads[1:], strict=True))
    scores, keys = call.plus(_scores(call, query, key), bias), call.count_to(call.extent(key, 2))
    if mask is not None:
        kept = _kept(call, mask, call.shape(query)[0], keys)
        scores = op("Add", scores, op("Where", kept, 0.0, call.get("mask_filter_value", -1e4)))
    if call.get("unidirectional"):
        tokens = call.extent(query, 2)
        places = call.plus(call.count_to(tokens), past[0] and call.extent(past[0], 2))
        earlier = op("LessOrEqual", keys, op("Unsqueeze", places, [1]))
        # ONNX Runtime lets a lone query see every key.
        scores = op("Where", op("Or", earlier, op("Equal", tokens, 1)), scores, _LOWEST)
    return _join_heads(call, op("MatMul", op("Softmax", scores), value)), key, value


def _attend_packed(
    call: Call, projections: list[ir.Value], past: Any, mask: Any, bias: Any
) -> Replacement:
    """Keys and values of the past and the present are stacked in one tensor."""
    heads = [_split_heads(call, part, call.get("num_heads")) for part in projections]
    earlier = [past and call.op("Gather", past, index) for index in (0, 1)]
    result, *present = _attend(call, heads, earlier, mask, bias)
    if not call.wants(1):
        return result
    return result, call.op("Concat", *(call.op("Unsqueeze", x, [0]) for x in present), axis=0)


@EXPANSIONS.of(
    "Attention", reads=f"{_COMMON} qkv_hidden_sizes", do_rotary=0, past_present_share_buffer=0
)
def _attention(call: Call) -> Replacement:
    x, weights, bias, mask, past, attention_bias = call.operands(6)
    widths = call.get("qkv_hidden_sizes") or [call.length(weights, 1) // 3] * 3
    pairs = zip(_parts(call, weights, widths), _parts(call, bias, widths), strict=True)
    projections = [call.plus(call.op("MatMul", x, matrix), shift) for matrix, shift in pairs]
    return _attend_packed(call, projections, past, mask, attention_bias)


@EXPANSIONS.of("QAttention", reads=_COMMON, do_rotary=0, past_present_share_buffer=0)
def _quantised_attention(call: Call) -> Replacement:
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = call.operands(9)
    packed = call.plus(real_product(call, (x, x_scale, x_zero), (weights, w_scale, w_zero)), bias)
    projections = _parts(call, packed, [call.length(weights, 1) // 3] * 3)
    return _attend_packed(call, projections, past, mask, None)


@EXPANSIONS.of("MultiHeadAttention", reads=_COMMON)
def _multi_head_attention(call: Call) -> Replacement:
    query, key, value, bias, mask, attention_bias, *past = call.operands(8)
    call.require(key and value and call.rank(query) == 3, "its queries, keys and values are packed")
    count = call.get("num_heads")
    if call.rank(key) == 4:  # Cross attention on keys and values that are already in heads.
        call.require(
            not any(past) and not call.wants(1) and not call.wants(2),
            "its keys come in heads, and it has a cache",
        )
        shift = bias and call.part(bias, 0, call.length(query, 2), 0)
        heads = [_split_heads(call, call.plus(query, shift), count), key, value]
    else:
        shifts = _parts(call, bias, [call.length(x, 2) for x in (query, key, value)])
        pairs = zip((query, key, value), shifts, strict=True)
        heads = [_split_heads(call, call.plus(*pair), count) for pair in pairs]
    return _attend(call, heads, past, mask, attention_bias)


def _rotated(
    call: Call, x: ir.Value, positions: ir.Value, tables: list[ir.Value], interleaved: bool
) -> ir.Value:
    """Turn pairs of each head's first features. `positions` is `[batch or 1, tokens]`."""
    op, half, size = call.op, call.length(tables[0], 1), call.length(x, 3)
    rows = op("Unsqueeze", positions, [1])
    cos, sin = (call.rows(table, rows) for table in tables)
    if interleaved:
        first, second = (op("Slice", x, [start], [2 * half], [3], [2]) for start in (0, 1))
    else:
        first, second = _parts(call, x, [half, half])
    turned = [
        op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
        op("Add", op("Mul", second, cos), op("Mul", first, sin)),
    ]
    if interleaved:
        pairs = op("Concat", *(op("Unsqueeze", part, [4]) for part in turned), axis=4)
        turned = [op("Reshape", pairs, [0, 0, 0, 2 * half])]
    rest = [call.part(x, 2 * half, size, 3)] if 2 * half < size else []
    return op("Concat", *turned, *rest, axis=3)


@EXPANSIONS.of(
    "RotaryEmbedding",
    reads="interleaved num_heads rotary_embedding_dim",
    scale=1,
    is_packed_batching=0,
)
def _rotary_embedding(call: Call) -> Replacement:
    x, positions, *tables = call.operands(4)
    flat, turned = call.rank(x) == 3, call.get("rotary_embedding_dim")
    if turned:
        tables = [call.part(table, 0, turned // 2, 1) for table in tables]
    if flat:
        whole_heads = call.length(x, 2) // (2 * call.length(tables[0], 1))
        x = _split_heads(call, x, call.get("num_heads") if turned else whole_heads)
    if call.rank(positions) < 2:  # The position of the first token.
        steps = call.op("Unsqueeze", call.count_to(call.extent(x, 2)), [0])
        positions = call.op("Add", steps, positions)
    result = _rotated(call, x, positions, tables, call.get("interleaved"))
    return _join_heads(call, result) if flat else result


@EXPANSIONS.of(
    "GroupQueryAttention",
    reads="num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved "
    "smooth_softmax qk_output qk_norm_epsilon",
    causal=1,
    sliding_window_cache=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
)
def _group_query_attention(call: Call) -> Replacement:
    query, key, value, past_key, past_value, last, total, *tables, positions = call.operands(10)
    call.require(call.get("smooth_softmax", 0) != 1, "it has a smooth softmax")
    op, counts = call.op, [call.get("num_heads"), *[call.get("kv_num_heads")] * 2]
    if key is None:
        size = call.length(query, 2) // sum(counts)
        query, key, value = _parts(call, query, [count * size for count in counts])
    pairs = zip((query, key, value), counts, strict=True)
    query, key, value = (_split_heads(call, *pair) for pair in pairs)

    tokens, total = call.extent(query, 2), op("Squeeze", call.cast(total, _INT64))
    lengths = op("Add", op("Reshape", call.cast(last, _INT64), [-1, 1]), 1)
    # A first prompt has no past, and may be padded.
    start = op("Where", op("Equal", total, tokens), 0, op("Sub", lengths, tokens))
    places = op("Add", start, call.count_to(tokens))
    if call.get("do_rotary"):
        call.require(positions is None, "it rotates by given positions")
        interleaved = call.get("rotary_interleaved")
        query, key = (_rotated(call, x, places, tables, interleaved) for x in (query, key))
    room = op("Max", total, call.extent(past_key, 2)) if past_key else total
    present = [
        _cache(call, *pair, start, places, room) for pair in ((past_key, key), (past_value, value))
    ]

    slots = call.count_to(call.extent(present[0], 2))

    # The heads that share their keys get an axis of their own, along which those are broadcast.
    size, group = call.length(query, 3), counts[0] // counts[1]
    query = op("Reshape", op("Transpose", query, perm=_SWAP), [0, 0, counts[1], group, size])
    keys = op("Transpose", op("Unsqueeze", present[0], [2]), perm=[0, 1, 2, 4, 3])
    scores = op("MatMul", op("Transpose", query, perm=[0, 2, 3, 1, 4]), keys)
    scores = call.times(scores, call.get("scale") or 1 / math.sqrt(size))
    if cap := call.get("softcap"):
        scores = call.times(op("Tanh", op("Div", scores, cap)), cap)
    places, lengths = (op("Unsqueeze", each, [1, 2, 4]) for each in (places, lengths))
    latest = op("Min", places, op("Sub", lengths, 1))
    seen = op("LessOrEqual", slots, latest)
    if (window := call.get("local_window_size", -1)) >= 0:
        seen = op("And", seen, op("Greater", slots, hidden := op("Sub", places, window)))
    shares = op("Softmax", op("Where", seen, scores, _LOWEST))
    result = op("MatMul", shares, op("Unsqueeze", present[1], [2]))
    if window >= 0:  # A padding token whose window holds only padding sees nothing.
        result = op("Where", op("Greater", latest, hidden), result, 0.0)
    return op(
        "Reshape", op("Transpose", result, perm=[0, 3, 1, 2, 4]), [0, 0, counts[0] * size]
    ), *present


def _cache(
    call: Call,
    past: ir.Value | None,
    new: ir.Value,
    start: ir.Value,
    places: ir.Value,
    room: ir.Value,
) -> ir.Value:
    """For each sequence: its first `start` entries of the past, the new ones, then zeros."""
    op, heads = call.op, call.length(new, 1)
    more = op("Unsqueeze", op("Sub", room, call.extent(past, 2)) if past else room, [0])
    shape = op("Concat", op("Shape", new, end=2), more, [call.length(new, 3)], axis=0)
    longer = op("Concat", *filter(None, (past, op("ConstantOfShape", shape))), axis=2)
    is_kept = op(
        "Less",
        op("Unsqueeze", call.count_to(call.extent(longer, 2)), [1]),
        op("Unsqueeze", start, [2, 3]),
    )
    sequences = op("Unsqueeze", call.count_to(call.extent(new, 0)), [1, 2, 3])
    coordinates = sequences, np.arange(heads).reshape(-1, 1, 1), op("Unsqueeze", places, [1, 3])
    shape = op("Concat", op("Shape", new, end=3), [1], axis=0)
    indices = op("Concat", *(op("Expand", each, shape) for each in coordinates), axis=3)
    return op("ScatterND", op("Where", is_kept, longer, 0.0), indices, new)
