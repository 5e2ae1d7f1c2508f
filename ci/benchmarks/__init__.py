"""Each module has `measure(scratch)`, which times some rows beside their peers. `ci/benchmark` runs them."""
