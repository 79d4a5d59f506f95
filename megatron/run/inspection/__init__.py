"""What `deepy inspect` finds out, as plain values fit for JSON, and how it prints them."""
