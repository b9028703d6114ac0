// Thresholding and greedy non-maximum suppression, for up to CAPACITY candidates an image.
#include "structs.cuh"

struct Span {
  float low, high;
  __device__ static Span around(float centre, float size) {
    return {centre - size / 2, centre + size / 2};
  }
  __device__ float shared(Span other) const {
    return fmaxf(fminf(high, other.high) - fmaxf(low, other.low), 0);
  }
  __device__ float hull(Span other) const { return fmaxf(high, other.high) - fminf(low, other.low); }
};

struct alignas(16) Box {
  float x, y, width, height;
  __device__ bool is_finite() const { return x * 0 + y * 0 + width * 0 + height * 0 == 0; }

  // By IoU, less the distance penalty to the power of `beta` if that is a number.
  __device__ bool overlaps(const Box& other, float most, float beta) const {
    const Span across = Span::around(x, width), others_across = Span::around(other.x, other.width);
    const Span down = Span::around(y, height), others_down = Span::around(other.y, other.height);
    const float shared = across.shared(others_across) * down.shared(others_down);
    if (shared == 0) return false;
    const float iou = shared / (width * height + other.width * other.height - shared);
    if (iou <= most || beta != beta) return iou > most;
    auto squared = [](float a, float b) { return a * a + b * b; };
    const float diagonal = squared(across.hull(others_across), down.hull(others_down));
    return iou - powf(squared(x - other.x, y - other.y) / fmaxf(diagonal, 1e-30f), beta) > most;
  }
};

struct Candidate {
  Box box;
  float score;
  unsigned kind, number;
  __device__ bool precedes(const Candidate& other) const {
    if (score != other.score) return score > other.score;
    return kind != other.kind ? kind < other.kind : number < other.number;
  }
};

struct List {
  unsigned passed, kept;  // the first may exceed CAPACITY
  Candidate rows[CAPACITY];
};

struct Selection {
  const Box* boxes;     // [image][box]
  const float* scores;  // [image][box][kind]
  List* lists;
  unsigned count;  // of scores
  Divisor kinds, per_image;
  float thresh, most_overlap, beta;
};

extern "C" __global__ void threshold(const Selection job) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= job.count || !(job.scores[thread] > job.thresh)) return;
  const unsigned box = job.kinds.into(thread), image = job.per_image.into(box);
  if (!job.boxes[box].is_finite()) return;
  List& list = job.lists[image];
  if (const unsigned row = atomicAdd(&list.passed, 1); row < CAPACITY)
    list.rows[row] = {job.boxes[box], job.scores[thread], thread - box * job.kinds.value,
                      box - image * job.per_image.value};
}

// A block takes an image, and a thread a candidate. It looks through its betters for one that is
// kept, and waits at any that is undecided. The best undecided candidate never has to.
extern "C" __global__ void __launch_bounds__(CAPACITY) suppress(const Selection job) {
  enum Fate : unsigned char { UNDECIDED, KEPT, DROPPED };
  __shared__ Candidate all[CAPACITY];
  __shared__ Fate fates[CAPACITY];
  List& list = job.lists[blockIdx.x];
  const unsigned count = list.passed;
  if (count > CAPACITY) return;

  const Candidate own = all[threadIdx.x] = list.rows[threadIdx.x];
  Fate fate = fates[threadIdx.x] = threadIdx.x < count ? UNDECIDED : DROPPED;
  auto threatens = [&](unsigned i) {
    return all[i].kind == own.kind && fates[i] != DROPPED && all[i].precedes(own) &&
           all[i].box.overlaps(own.box, job.most_overlap, job.beta);
  };
  for (unsigned other = 0; __syncthreads_or(fate == UNDECIDED); fates[threadIdx.x] = fate) {
    if (fate == UNDECIDED) {
      while (other < count && !threatens(other)) other++;
      fate = other == count ? KEPT : fates[other] == KEPT ? DROPPED : UNDECIDED;
    }
    __syncthreads();
  }
  if (fate != KEPT) return;

  unsigned rank = 0;
#pragma unroll 4
  for (unsigned i = 0; i < count; i++) rank += (fates[i] == KEPT) & all[i].precedes(own);
  list.rows[rank] = own;
  atomicAdd(&list.kept, 1);
}
