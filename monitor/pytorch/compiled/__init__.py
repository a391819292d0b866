"""Module calls inside `torch.compile`.

A hook that dynamo traces (`tracing`) leaves one operator in the graph. AOTAutograd turns that (`lowering`) into
operators that call back into Python whenever the graph runs (`runtime`): one with the tensors, and one in the backward
with each gradient. They return nothing, so the model's values do not pass through them and nothing is saved for them.
The graph holds no name, step or setting: a module is known by a tensor that is an input of the graph, so that one
compilation serves every block and every step.
"""
