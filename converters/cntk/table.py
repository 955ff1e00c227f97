from ..retired import new_table

OPERATORS = new_table("CNTK")
