"""What `deepy inspect` reports.

Each subject has a `describe_*` function, which returns the plain values that `--json` prints, and a `format_*`
function, which turns those into lines of text. The JSON field names are part of the command's interface.
"""
