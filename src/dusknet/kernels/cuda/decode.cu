// From a [yolo] layer's output to its boxes and their scores. A thread takes one score.
#include "structs.cuh"

struct Decoding {
  Map<const float> outputs;
  const float* anchors;   // [anchor][width, height], as fractions of the image
  float *boxes, *scores;  // of this head's first slot
  Pixels cells;
  Divisor kinds, per_cell;
  unsigned per_image;  // the boxes of all heads
  float rows, columns;
  int squared;
};

extern "C" __global__ void decode(const Decoding job) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned slot = job.kinds.into(thread), kind = thread - slot * job.kinds.value;
  const unsigned number = job.per_cell.into(slot), anchor = slot - number * job.per_cell.value;
  if (number >= job.cells.count) return;

  const Pixel cell = job.cells[number];
  auto entry = [&](unsigned i) {
    return job.outputs.at(cell)[(anchor * (5 + job.kinds.value) + i) * job.outputs.channel];
  };
  const unsigned box = cell.image * job.per_image + cell.in_image * job.per_cell.value + anchor;
  job.scores[box * job.kinds.value + kind] = entry(4) * entry(5 + kind);
  if (kind) return;

  auto side = [&](int axis) {
    const float raw = entry(2 + axis);
    return (job.squared ? 4 * raw * raw : expf(raw)) * job.anchors[2 * anchor + axis];
  };
  const float x = (cell.column + entry(0)) / job.columns, y = (cell.row + entry(1)) / job.rows;
  ((Run<float, 4>*)job.boxes)[box] = {x, y, side(0), side(1)};
}
