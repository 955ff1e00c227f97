from samegraph.graph.operators import OperatorTable

OPERATORS = OperatorTable("JAX")
