from samegraph.results import Row


def row(label, **fields):
    settings = {"mode": "infer", "device": "cpu", "batch_size": 4, "precision": "fp32"}
    identity = {"model": "toy", "graph": "sha256:0", "parameters": 1, "backend": label}
    return Row(**identity | settings | {"label": label, "threads": 2} | fields)
