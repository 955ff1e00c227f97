from samegraph.graph.operators import OperatorTable

OPERATORS = OperatorTable("PyTorch")
