// Box decoding, thresholding and greedy NMS, for up to CAPACITY candidates per image.
#include "structs.cuh"

// A strided view of an (N, anchors, entries, H, W) tensor.
struct Entries {
  Buffer<const float> first_anchor;
  unsigned anchor_stride;
  __device__ float get(Pixel cell, unsigned anchor, unsigned entry) const {
    return first_anchor.at(cell)[anchor * anchor_stride + entry * first_anchor.channel];
  }
};

enum SizeFormula { EXPONENTIAL, NEW_COORDS, SQUARE, LINEAR };  // As in kernels/heads.py.

struct DecodeArgs {
  Entries box_entries, objectness, probabilities, deviations;  // `deviations` may be null.
  const float* anchors;   // [anchor][width, height], as fractions of the image. It may be null.
  float *boxes, *scores;  // This head's first entries in two arrays that all heads share.
  Pixels cells;
  Divisor classes, per_cell;
  unsigned per_image;  // The number of boxes that all heads together predict for an image.
  float rows, columns;
  SizeFormula size_formula;
};

// Decodes a detection head. A thread writes one score, and class 0's thread also writes the box.
extern "C" __global__ void decode(const DecodeArgs args) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned in_head = args.classes.divide(thread);
  const unsigned class_id = thread - in_head * args.classes.value;
  const unsigned index = args.per_cell.divide(in_head);
  const unsigned anchor = in_head - index * args.per_cell.value;
  if (index >= args.cells.count) return;

  const Pixel cell = args.cells[index];
  float probability = args.probabilities.get(cell, anchor, class_id);
  if (args.deviations.first_anchor.data) {
    float sum = 0;
    for (int i = 0; i < 4; i++) sum += args.deviations.get(cell, anchor, i);
    probability *= 1 - sum / 4;
  }
  const unsigned box = cell.image * args.per_image + cell.in_image * args.per_cell.value + anchor;
  const float objectness = args.objectness.get(cell, anchor, 0);
  args.scores[box * args.classes.value + class_id] = objectness * probability;
  if (class_id) return;

  auto entry = [&](unsigned i) { return args.box_entries.get(cell, anchor, i); };
  auto side = [&](int axis) {
    const float t = entry(2 + axis), unit = args.anchors ? args.anchors[2 * anchor + axis] : 1;
    switch (args.size_formula) {
      case EXPONENTIAL: return expf(t) * unit;
      case NEW_COORDS: return 4 * t * t * unit;
      case SQUARE: return t * t * unit;
      default: return t * unit;
    }
  };
  const float x = (cell.column + entry(0)) / args.columns, y = (cell.row + entry(1)) / args.rows;
  ((Vec<float, 4>*)args.boxes)[box] = {x, y, side(0), side(1)};
}

struct Span {
  float low, high;
  __device__ static Span from(float centre, float size) {
    return {centre - size / 2, centre + size / 2};
  }
  __device__ float overlap(Span other) const {
    return fmaxf(fminf(high, other.high) - fmaxf(low, other.low), 0);
  }
  __device__ float hull(Span other) const { return fmaxf(high, other.high) - fminf(low, other.low); }
};

struct alignas(16) Box {
  float x, y, width, height;
  __device__ bool is_finite() const { return x * 0 + y * 0 + width * 0 + height * 0 == 0; }

  // Tests whether the IoU exceeds `limit`. For DIoU-NMS, the distance penalty to the power of
  // `beta` is subtracted from the IoU first. A `beta` of NaN selects the plain IoU.
  __device__ bool overlaps(const Box& other, float limit, float beta) const {
    const Span xs = Span::from(x, width), other_xs = Span::from(other.x, other.width);
    const Span ys = Span::from(y, height), other_ys = Span::from(other.y, other.height);
    const float intersection = xs.overlap(other_xs) * ys.overlap(other_ys);
    if (intersection == 0) return false;
    const float iou = intersection / (width * height + other.width * other.height - intersection);
    if (iou <= limit || beta != beta) return iou > limit;
    auto squared = [](float a, float b) { return a * a + b * b; };
    const float diagonal = squared(xs.hull(other_xs), ys.hull(other_ys));
    return iou - powf(squared(x - other.x, y - other.y) / fmaxf(diagonal, 1e-30f), beta) > limit;
  }
};

struct Candidate {
  Box box;
  float score;
  unsigned class_id, index;
  __device__ bool outranks(const Candidate& other) const {
    if (score != other.score) return score > other.score;
    return class_id != other.class_id ? class_id < other.class_id : index < other.index;
  }
};

struct CandidateList {
  unsigned passed, kept;  // The counts before and after NMS. `passed` may exceed CAPACITY.
  Candidate rows[CAPACITY];
};

struct NmsArgs {
  const Box* boxes;     // [image][box]
  const float* scores;  // [image][box][class]
  CandidateList* lists;
  unsigned score_count;
  Divisor classes, per_image;
  float thresh, max_iou, beta;
  int agnostic;  // Whether a box also suppresses boxes of other classes.
};

extern "C" __global__ void threshold(const NmsArgs args) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= args.score_count || !(args.scores[thread] > args.thresh)) return;
  const unsigned box = args.classes.divide(thread), image = args.per_image.divide(box);
  if (!args.boxes[box].is_finite()) return;
  CandidateList& list = args.lists[image];
  if (const unsigned row = atomicAdd(&list.passed, 1); row < CAPACITY)
    list.rows[row] = {args.boxes[box], args.scores[thread], thread - box * args.classes.value,
                      box - image * args.per_image.value};
}

// Runs greedy NMS without sorting, with one block per image and one thread per candidate box.
// A box is dropped if a better box of its class overlaps it and is kept. While that better box is
// undecided, the thread waits. The best undecided box never waits, so the loop always ends.
// The kept boxes are then written back, best first.
extern "C" __global__ void __launch_bounds__(CAPACITY) suppress(const NmsArgs args) {
  enum State : unsigned char { UNDECIDED, KEPT, DROPPED };
  __shared__ Candidate all[CAPACITY];
  __shared__ State states[CAPACITY];
  CandidateList& list = args.lists[blockIdx.x];
  const unsigned count = list.passed;
  if (count > CAPACITY) return;

  const Candidate own = all[threadIdx.x] = list.rows[threadIdx.x];
  State state = states[threadIdx.x] = threadIdx.x < count ? UNDECIDED : DROPPED;
  auto may_suppress = [&](unsigned i) {
    return (args.agnostic || all[i].class_id == own.class_id) && states[i] != DROPPED &&
           all[i].outranks(own) && all[i].box.overlaps(own.box, args.max_iou, args.beta);
  };
  for (unsigned other = 0; __syncthreads_or(state == UNDECIDED); states[threadIdx.x] = state) {
    if (state == UNDECIDED) {
      while (other < count && !may_suppress(other)) other++;
      state = other == count ? KEPT : states[other] == KEPT ? DROPPED : UNDECIDED;
    }
    __syncthreads();
  }
  if (state != KEPT) return;

  unsigned rank = 0;
#pragma unroll 4
  for (unsigned i = 0; i < count; i++) rank += (states[i] == KEPT) & all[i].outranks(own);
  list.rows[rank] = own;
  atomicAdd(&list.kept, 1);
}
