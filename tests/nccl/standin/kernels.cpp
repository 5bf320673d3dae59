// Kernels keep their place in a stream and compute nothing, with two exceptions:
// torch.cuda._sleep(n) holds its stream for n nanoseconds, and torch._assert_async of a false
// boolean stops the device for good.
#include <cstdint>
#include <cstring>

#include "runtime.h"

namespace standin {
namespace {
const void *sleep_kernel, *assert_kernel;

thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} configuration;

int run_kernel(const void* function, void** arguments, void* stream) {
  Step step = lasting(function == sleep_kernel ? *(int64_t*)arguments[0] * 1e-9 : 0);
  if (function == assert_kernel) {
    step = [holds = *(bool**)arguments[0]] {
      if (!*holds) fault = cudaErrorAssert;
      return true;
    };
  }
  return launch(stream, [step] { return step; });
}
}  // namespace

API void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

API void __cudaRegisterFatBinaryEnd() {}
API void __cudaUnregisterFatBinary() {}
API void __cudaRegisterVar() {}

API void __cudaRegisterFunction(void**, const void* function, const char* mangled_name) {
  if (strstr(mangled_name, "11spin_kernelE")) sleep_kernel = function;
  if (strstr(mangled_name, "_assert_async_cuda_kernelIbE")) assert_kernel = function;
}

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return 0;
}

API int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}

API int __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  return run_kernel(kernel, arguments, stream);
}

API int cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, void* stream) {
  return run_kernel(function, arguments, stream);
}

API int cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function, void** arguments) {
  return run_kernel(function, arguments, how->stream);
}

API int cudaFuncSetAttribute() { return 0; }

API int cudaFuncGetAttributes(cudaFuncAttributes* out) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->ptxVersion = out->binaryVersion = 80;
  return 0;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out) {
  *out = 2;
  return 0;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(out);
}
}  // namespace standin
