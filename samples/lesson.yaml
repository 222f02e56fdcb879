# Two pinned products for 8 devices. The first leaves its rows cut in two and its columns in four. The second wants
# its rows in four and its contracted dimension in two, so the plan redistributes between them and then sums.
name: lesson
dims: {batch: 64, features: 32, hidden: 128, classes: 16}
inputs:
  x: {shape: [batch, features]}
parameters:
  w1: {shape: [features, hidden]}
  w2: {shape: [hidden, classes]}
ops:
  - {name: first, type: MatMul, inputs: [x, w1], strategy: [[2, 1], [1, 4]]}
  - {name: second, type: MatMul, inputs: [first, w2], strategy: "((4, 2), (2, 1))"}
loss: second
