"""The daemons' whole life: start, adoption, supervision, healing and removal."""
