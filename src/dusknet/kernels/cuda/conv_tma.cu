// Float convolution on Hopper: an implicit GEMM whose rows are pixels and whose columns are filters.
//
// One thread has the copy engine gather windows and weights into a ring of stages. Teams of
// warpgroups take the block's tiles in turn, so that one multiplies while the others finish.
// The weights lie as [tap][channels / DEPTH][filter tile], with their columns dealt out so that a
// lane ends up with eight neighbouring filters.
//
// pipeline.py defines:
//   ROW_TILES, GROUPS   a warpgroup's share: so many times 64 pixels by so many times 32 filters
//   TEAM, TEAMS         the warpgroups that share a tile's filters, and the teams to a block
//   DEPTH, STAGES       the channels in a stage, and the stages in the ring
//   RESIDENT            the blocks that a multiprocessor must have registers for
//   REGISTERS           what each multiplying thread takes over from the loader, or 0
#include "epilogue.cuh"
#include "hopper.cuh"

constexpr int PIXELS = 64 * ROW_TILES * TEAM, FILTERS = 32 * GROUPS, WORKERS = 128 * TEAM * TEAMS;

struct Convolution {
  Windows windows;
  Ending ending;
  const Float* weights;
  Divisor across;  // tiles
  unsigned tiles;
  int channels, size, row_stride, column_stride, padding;

  __device__ int steps() const { return size * size * ((channels + DEPTH - 1) / DEPTH); }
  __device__ unsigned first_pixel(unsigned tile) const { return across.into(tile) * PIXELS; }
  __device__ unsigned first_filter(unsigned tile) const {
    return (tile - across.into(tile) * across.value) * FILTERS;
  }
};

struct Shared {
  struct Stage {
    Float rows[PIXELS * DEPTH], columns[FILTERS * DEPTH];
  } stages[STAGES];
  Barrier full[STAGES], empty[STAGES], turns[TEAMS];
};

// A place in the ring, and the parity of the lap.
struct Cursor {
  unsigned slot, lap;
  __device__ static Cursor at(unsigned step) { return {step % STAGES, step / STAGES % 2}; }
  __device__ void advance() {
    if (++slot == STAGES) slot = 0, lap ^= 1;
  }
};

__device__ inline void load_tiles(const Convolution& job, Shared& shared) {
  Cursor next = {};
  for (unsigned tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Pixel first = job.ending.pixels[job.first_pixel(tile)];
    const int top = first.row * job.row_stride - job.padding;
    const int left = first.column * job.column_stride - job.padding;
    const Float* weights = job.weights + job.first_filter(tile) * DEPTH;
    int down = 0, across = 0, channel = 0;
    for (int step = job.steps(); step > 0; step--, next.advance()) {
      auto& stage = shared.stages[next.slot];
      Barrier& full = shared.full[next.slot];
      shared.empty[next.slot].await(next.lap ^ 1);
      full.announce(sizeof stage);
      job.windows.copy(stage.rows, full, first.image, top, left, channel, down, across);
      copy_bytes(stage.columns, full, weights, sizeof stage.columns);
      weights += job.across.value * FILTERS * DEPTH;
      if ((channel += DEPTH) >= job.channels) channel = 0, across++;
      if (across == job.size) across = 0, down++;
    }
  }
}

// One lane's part in a tile.
struct Tile {
  const Ending& ending;
  const unsigned first_pixel, first_filter;
  float sums[ROW_TILES][16 * GROUPS];
  Eight<Float> shortcuts[2 * ROW_TILES][GROUPS];

  __device__ unsigned number(int row) const { return first_pixel + row / 2 * 64 + row % 2 * 8; }
  __device__ float& sum(int row, int group, int filter) {
    return sums[row / 2][16 * group + filter / 2 * 4 + row % 2 * 2 + filter % 2];
  }

  // All that the ending reads is fetched now, and arrives during the products.
  __device__ void start() {
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const auto bias = constants(ending.bias + first_filter + 32 * group);
#pragma unroll
      for (int row = 0; row < 2 * ROW_TILES; row++) {
#pragma unroll
        for (int i = 0; i < 8; i++) sum(row, group, i) = bias[i];
        const Pixel pixel = ending.pixels[min(number(row), ending.pixels.count - 1)];
        shortcuts[row][group] = ending.shortcut(pixel, first_filter + 32 * group);
      }
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; row++) {
      if (number(row) >= ending.pixels.count) return;
      const Pixel pixel = ending.pixels[number(row)];
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        Run<float, 8> z;
#pragma unroll
        for (int i = 0; i < 8; i++) z[i] = sum(row, group, i);
        ending.store(pixel, first_filter + 32 * group, z, shortcuts[row][group]);
      }
    }
  }
};

__device__ inline void multiply_tiles(const Convolution& job, Shared& shared, unsigned warpgroup) {
  const unsigned team = warpgroup / TEAM, first_row = warpgroup % TEAM * 64 * ROW_TILES;
  const unsigned lane = threadIdx.x % 32, row = first_row + threadIdx.x % 128 / 32 * 16 + lane / 4;
  const int steps = job.steps();
  for (unsigned turn = team, number; (number = blockIdx.x + turn * gridDim.x) < job.tiles;
       turn += TEAMS) {
    Tile tile{job.ending, job.first_pixel(number) + row, job.first_filter(number) + lane % 4 * 8};
    tile.start();
    // Without turns, a team could take an earlier lap's stage for its own.
    if (TEAMS > 1 && turn > 0) shared.turns[team].await((turn - 1) / TEAMS % 2);

    Cursor next = Cursor::at(turn * steps);
    unsigned in_use = 0;
    pin(tile.sums);
    for (int step = 0; step < steps; step++, next.advance()) {
      const auto& stage = shared.stages[next.slot];
      shared.full[next.slot].await(next.lap);
      open_products();
#pragma unroll
      for (int i = 0; i < ROW_TILES; i++)
        start_product<DEPTH>(tile.sums[i], stage.rows + (first_row + 64 * i) * DEPTH, stage.columns);
      close_products();
      await_products<1>();
      if (step > 0 && lane == 0) shared.empty[in_use].arrive();
      in_use = next.slot;
    }
    if (TEAMS > 1 && lane == 0) shared.turns[(team + 1) % TEAMS].arrive();
    await_products<0>();
    pin(tile.sums);
    if (lane == 0) shared.empty[in_use].arrive();
    tile.finish();
  }
}

// A small batch finds its weights in DRAM. They are fetched while the layer before still runs.
__device__ inline void prefetch_weights(const Convolution& job) {
  const unsigned count = job.steps() * job.across.value * FILTERS * DEPTH, LINE = 64;
  for (unsigned i = (blockIdx.x * WORKERS + threadIdx.x) * LINE; i < count;
       i += gridDim.x * WORKERS * LINE)
    prefetch(job.weights + i);
}

extern "C" __global__ void __launch_bounds__(WORKERS + (REGISTERS ? 128 : 32), RESIDENT)
    convolve(const __grid_constant__ Convolution job) {
  Shared& shared = *(Shared*)shared_memory();
  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].prepare(1);
    shared.empty[threadIdx.x].prepare(4 * TEAM);
  }
  if (threadIdx.x < TEAMS) shared.turns[threadIdx.x].prepare(4 * TEAM);
  if (threadIdx.x == WORKERS) job.windows.prefetch();
  share_with_tensor_cores();

  if (const unsigned warp = own_warp(); warp >= WORKERS / 32) {
    if constexpr (REGISTERS) give_up_registers<40>();
    await_earlier_kernels();
    if (warp == WORKERS / 32 && is_elected()) load_tiles(job, shared);
  } else {
    if constexpr (REGISTERS) take_registers<REGISTERS>();
    prefetch_weights(job);
    await_earlier_kernels();
    multiply_tiles(job, shared, warp / 4);
  }
}
