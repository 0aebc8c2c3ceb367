// Enough of CUDA to run a kernel on the host, one thread after another.
// Kernels that shuffle run each warp as 32 coroutines, which take turns at every shuffle.
#include <ucontext.h>

#define __global__
#define __device__
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static const long long* arguments;
static void run_thread();

// The builtins spare every compile the cost of parsing <cmath>.
#define OVERLOAD(g) \
  template <class... T> static float g(float a, T... b) { return __builtin_##g##f(a, b...); } \
  template <class... T> static double g(double a, T... b) { return __builtin_##g(a, b...); }
OVERLOAD(fabs) OVERLOAD(sqrt) OVERLOAD(floor) OVERLOAD(fma) OVERLOAD(fmax)
OVERLOAD(exp) OVERLOAD(expm1) OVERLOAD(log) OVERLOAD(log1p) OVERLOAD(sin) OVERLOAD(cos)
OVERLOAD(atan)

static inline float __int_as_float(int bits) {
  float value;
  __builtin_memcpy(&value, &bits, 4);
  return value;
}

static ucontext_t scheduler, lanes[32];
static char stacks[32][1 << 16];
static double offered[2][32];
static int shuffles[32], running;

template <class T> static T __shfl_xor_sync(unsigned, T value, int gap) {
  const int lane = threadIdx.x % 32, turn = shuffles[lane]++ % 2;
  offered[turn][lane] = value;
  swapcontext(&lanes[lane], &scheduler);
  return T(offered[turn][lane ^ gap]);
}

static void run_lane() {
  run_thread();
  running--;
}

static void run_warp(unsigned first) {
  for (int lane = 0; lane < 32; lane++) {
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack.ss_sp = stacks[lane];
    lanes[lane].uc_stack.ss_size = sizeof stacks[lane];
    lanes[lane].uc_link = &scheduler;
    makecontext(&lanes[lane], run_lane, 0);
    shuffles[lane] = 0;
  }
  for (running = 32; running;) {
    for (int lane = 0; lane < 32; lane++) {
      threadIdx.x = first + lane;
      swapcontext(&scheduler, &lanes[lane]);
    }
    if (running % 32) __builtin_trap();  // part of the warp missed a shuffle
  }
}

extern "C" void launch(const long long* words, int blocks, int threads, int in_warps) {
  arguments = words, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
    for (unsigned thread = 0; thread < blockDim.x; thread += in_warps ? 32 : 1)
      if (in_warps) run_warp(thread);
      else threadIdx.x = thread, run_thread();
}
