from tvm_prep.rules import node_rule


@node_rule("Relu")
def relu_to_max(node, build):
    x = node.inputs[0]
    return build.op("Max", x, build.constant(0, like=x))
