// In place of CuPy's, which is made of the GPU's instructions. Threads run one at a time here.
#pragma once

template <class T, class U>
T atomicAdd(T* address, U value) {
    const T old = *address;
    *address += value;
    return old;
}
