# Prints one metric's samples as a Markdown table that compares authkey with both bare stacks.
#
# Input lines are `METRIC TYPE SIZE STACK VALUE`, sorted by type, size and then value.
# With `target` set, the verdict compares the ratio with it, and the spread is the whole range.
# Otherwise the spread is the interquartile range, and ranges that overlap are within noise.
# With `shared_target` set too, SIZE is a number of keys, and that is the target for more than one.

function quantile(row, stack, fraction,    position, below, low) {
    position = 1 + (count[row, stack] - 1) * fraction
    below = int(position)
    low = sample[row, stack, below]
    return low + (position - below) * (sample[row, stack, below + 1] - low)
}

function median(row, stack) { return quantile(row, stack, 0.5) }
function lower(row, stack) { return quantile(row, stack, target ? 0 : 0.25) }
function upper(row, stack) { return quantile(row, stack, target ? 1 : 0.75) }

function cell(row, stack,    middle) {
    middle = median(row, stack)
    return sprintf((middle < 100 ? "%.2f" : "%.0f") " (%.0f%%)", middle,
                   100 * (upper(row, stack) - lower(row, stack)) / middle)
}

function verdict(row, base, ratio) {
    if (target)
        return ratio <= goal[row] ? "met" : "**missed**"
    if (lower(row, "authkey") <= upper(row, base) && lower(row, base) <= upper(row, "authkey"))
        return "noise"
    return (ratio > 1) == (metric == "bandwidth") ? "faster" : "**slower**"
}

function comparison(row, base,    ratio) {
    ratio = median(row, "authkey") / median(row, base)
    return sprintf("%.3fx %s", ratio, verdict(row, base, ratio))
}

function bytes(size) {
    if (size >= 1048576)
        return size / 1048576 " MiB"
    return size >= 1024 ? size / 1024 " KiB" : size " B"
}

$1 == metric {
    row = toupper($2) " | " (shared_target ? $3 : bytes($3))
    goal[row] = shared_target && $3 > 1 ? shared_target : target
    if (row != rows[row_count])
        rows[++row_count] = row
    sample[row, $4, ++count[row, $4]] = $5
}

END {
    print "| Endpoint | " (shared_target ? "Keys" : "Size") " | Bare | Threaded | authkey | To bare | To threaded |"
    print "|---|--:|--:|--:|--:|---|---|"
    for (i = 1; i <= row_count; i++) {
        row = rows[i]
        printf "| %s | %s | %s | %s | %s | %s |\n", row, cell(row, "bare"), cell(row, "threaded"),
            cell(row, "authkey"), comparison(row, "bare"), comparison(row, "threaded")
    }
}
