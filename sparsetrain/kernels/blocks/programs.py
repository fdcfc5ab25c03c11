"""The Triton programs. `launch` wraps them in `triton.jit` and gives them their arguments.

They call only Triton's built-in functions and not those of its standard library, such as
`tl.zeros`. That lets one process both compile and interpret them. Under the interpreter they get
`widens`, since it multiplies the bits of bfloat16 as if they were integers.

All matrices are contiguous, and have fewer than 2**31 entries. `index` describes the tables.
"""

import triton.language as tl


def masked_cast(
    weight: tl.tensor,
    mask: tl.tensor,
    result: tl.tensor,
    groups: tl.tensor,
    most_groups: tl.tensor,
    width: tl.tensor,
    side: tl.constexpr,
    rows: tl.constexpr,
    group_size: tl.constexpr,
) -> None:
    """Write `rows` rows of one block of the masked weight. A dropped block is not even read."""
    block, blocks_across = tl.program_id(0), width // side
    row = block // blocks_across * side + tl.program_id(1) * rows + tl.arange(0, rows)
    column = block % blocks_across * side + tl.arange(0, side)
    places = row[:, None] * width + column[None, :]
    values = tl.full((rows, side), 0, tl.float32)
    if tl.load(groups + 2 + most_groups * (1 + group_size) + block) >= 0:
        values = tl.where(tl.load(mask + places) != 0, tl.load(weight + places).to(tl.float32), 0.0)
    tl.store(result + places, values.to(result.dtype.element_ty))


def product(
    inputs: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    in_width: tl.tensor,
    out_width: tl.tensor,
    side: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
    transposes: tl.constexpr,
    uses_tma: tl.constexpr,
    widens: tl.constexpr,
) -> None:
    """Compute `tile` tokens by one block of features of `inputs @ weight.T` or `inputs @ weight`.

    With `uses_tma` the first three arguments are tensor descriptors, which clip at the last token.
    """
    turns: tl.constexpr = side // step
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * tile
    first_output = tl.program_id(1) * side
    token, output = first_token + tl.arange(0, tile), first_output + tl.arange(0, side)
    within = tl.arange(0, step)
    kept = starts + tl.num_programs(1) + 1
    begin, end = tl.load(starts + tl.program_id(1)), tl.load(starts + tl.program_id(1) + 1)
    block = tl.load(kept + begin)
    total = tl.full((tile, side), 0, tl.float32)
    for turn in range(begin * turns, end * turns):
        first_input = block * side + (turn % turns) * step
        # The index is read a turn ahead, so that the loads of the tiles do not wait for it.
        block = tl.load(kept + (turn + 1) // turns)
        if uses_tma:
            left = inputs.load([first_token, first_input])
            if transposes:
                right = weight.load([first_output, first_input]).T
            else:
                right = weight.load([first_input, first_output])
        else:
            # Tokens past the end wrap around, which spares the load a mask. They are not stored.
            left_places = (token % tokens)[:, None] * in_width + within[None, :]
            left = tl.load(inputs + first_input + left_places)
            if transposes:
                right_places = output[None, :] * in_width + within[:, None]
                right = tl.load(weight + first_input + right_places)
            else:
                right_places = within[:, None] * out_width + output[None, :]
                right = tl.load(weight + first_input * out_width + right_places)
        if widens:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[None, :]
    if uses_tma:
        result.store([first_token, first_output], total.to(result.dtype))
    else:
        places = token[:, None] * out_width + output[None, :]
        tl.store(result + places, total.to(result.dtype.element_ty), mask=token[:, None] < tokens)


def partial_gradients(
    of_rows: tl.tensor,
    of_columns: tl.tensor,
    partials: tl.tensor,
    groups: tl.tensor,
    tokens: tl.tensor,
    most_groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    side: tl.constexpr,
    group_size: tl.constexpr,
    step: tl.constexpr,
    programs: tl.constexpr,
    least_share: tl.constexpr,
    widens: tl.constexpr,
) -> None:
    """Compute one group of blocks of `of_rows.T @ of_columns`, over one share of the tokens.

    The grid suits any mask. The shares are worked out here from the present number of groups, so
    that a CUDA graph follows a new mask, and the programs that are left over stop at once.
    """
    count = tl.load(groups)
    divisor = tl.maximum(count, 1)
    share = ((tokens - 1) // (least_share * tl.maximum(programs // divisor, 1)) + 1) * least_share
    group, begin = tl.program_id(0) % divisor, tl.program_id(0) // divisor * share
    if tl.program_id(0) >= count * ((tokens - 1) // share + 1):
        return
    across, down = tl.arange(0, group_size * side), tl.arange(0, side)
    block = tl.load(groups + 2 + most_groups + group * group_size + across // side)
    is_used = block >= 0
    column = tl.max_contiguous(tl.multiple_of(block * side + across % side, side), side)
    row = tl.load(groups + 2 + group) * side + down
    total = tl.full((group_size * side, side), 0, tl.float32)
    for first_token in range(begin, tl.minimum(begin + share, tokens), step):
        token = (first_token + tl.arange(0, step))[:, None]
        is_wanted = (token < tokens) & is_used[None, :]
        left = tl.load(of_columns + token * width + column[None, :], mask=is_wanted, other=0.0)
        right = tl.load(of_rows + token * height + row[None, :], mask=token < tokens, other=0.0)
        if widens:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left.T, right, total)
    own_rows = tl.program_id(0) * side + down
    tl.store(partials + own_rows[None, :] * (group_size * side) + across[:, None], total)


def summed_gradient(
    partials: tl.tensor,
    mask: tl.tensor,
    result: tl.tensor,
    groups: tl.tensor,
    tokens: tl.tensor,
    most_groups: tl.tensor,
    width: tl.tensor,
    side: tl.constexpr,
    rows: tl.constexpr,
    group_size: tl.constexpr,
    programs: tl.constexpr,
    least_share: tl.constexpr,
) -> None:
    """Write `rows` rows of one block of the gradient: its shares added in order, or else zeros."""
    block, blocks_across = tl.program_id(0), width // side
    down, across = tl.program_id(1) * rows + tl.arange(0, rows), tl.arange(0, side)
    row, column = block // blocks_across * side + down, block % blocks_across * side + across
    places = row[:, None] * width + column[None, :]
    slot = tl.load(groups + 2 + most_groups * (1 + group_size) + block)
    total = tl.full((rows, side), 0, tl.float32)
    if slot >= 0:
        count = tl.load(groups)
        share = ((tokens - 1) // (least_share * tl.maximum(programs // count, 1)) + 1) * least_share
        in_group = down[:, None] * (group_size * side) + slot % group_size * side + across[None, :]
        for part in range((tokens - 1) // share + 1):
            program = part * count + slot // group_size
            total += tl.load(partials + program * (group_size * side * side) + in_group)
        is_dense = tl.load(groups + 1) != 0
        total = tl.where((tl.load(mask + places) != 0) | is_dense, total, 0.0)
    tl.store(result + places, total.to(result.dtype.element_ty))
