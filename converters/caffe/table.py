from ..retired import table_of_layers

OPERATORS = table_of_layers("Caffe")
