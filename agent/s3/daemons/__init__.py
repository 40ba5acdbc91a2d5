"""One daemon and the pool of them: its plan, start, state, record, adoption and removal."""
