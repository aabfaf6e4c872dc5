// fuser IR, format 1
// A softmax over each of n rows. Try `fuser-opt --default --print-between-passes` on it.
tensor.symbol n in [1, 65536] hint 8

tensor.func @softmax(%x: !tensor.array<[n, 256], f32>) {
  %top = tensor.reduce max(%x) over [1]
  %tops = tensor.broadcast %top to [n, 256] axes [0]
  %shifted = tensor.map sub(%x, %tops)
  %weights = tensor.map exp(%shifted)
  %total = tensor.reduce sum(%weights) over [1]
  %totals = tensor.broadcast %total to [n, 256] axes [0]
  %y = tensor.map div(%weights, %totals)
  tensor.return (%y)
}
