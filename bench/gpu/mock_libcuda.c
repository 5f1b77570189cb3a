/* A libcuda with no device behind it, for mock_driver.py. Every call succeeds, and a launch is only counted. */

#include <stddef.h>
#include <stdint.h>

int mock_multiprocessors, mock_shared_bytes;
long mock_launches;
/* If set, it is shown each launch. A CUlaunchConfig starts with the number of blocks on the grid's first axis. */
void (*mock_on_launch)(uintptr_t function, unsigned blocks, void **parameters);

static uintptr_t last_handle;

/* From CUdevice_attribute and CUfunction_attribute in cuda.h. */
enum { WARP_SIZE = 10, REGISTERS_PER_BLOCK = 12, MULTIPROCESSORS = 16, SHARED_PER_MULTIPROCESSOR = 81, SHARED_OPTIN = 97 };
enum { THREADS_PER_BLOCK = 0 };

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
        case WARP_SIZE: *value = 32; break;
        case REGISTERS_PER_BLOCK: *value = 1 << 16; break;
        case MULTIPROCESSORS: *value = mock_multiprocessors; break;
        case SHARED_PER_MULTIPROCESSOR: *value = mock_shared_bytes + 1024; break;
        case SHARED_OPTIN: *value = mock_shared_bytes; break;
        default: *value = 1;
    }
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = attribute == THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}

/* Triton asks only for a pointer's address on the device. */
int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t pointer) {
    *address = pointer;
    return 0;
}

int cuLaunchKernelEx(const unsigned *config, uintptr_t function, void **parameters, void **extra) {
    mock_launches++;
    if (mock_on_launch != NULL) mock_on_launch(function, config[0], parameters);
    return 0;
}

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
GIVES(cuModuleLoadData, uintptr_t, ++last_handle)
GIVES(cuModuleGetFunction, uintptr_t, ++last_handle)
GIVES(cuCtxGetCurrent, uintptr_t, 1)
GIVES(cuDevicePrimaryCtxRetain, uintptr_t, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDriverGetVersion, int, 13000)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
