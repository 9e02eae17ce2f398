// Follows cuSOLVER's potrf on a row-major tile: clears what is above the diagonal, and turns a
// failure into zeros on the diagonal, so that nobody has to wait for the status now.
template <typename Real>
__global__ void finish_factor(Real* a, int n, const int* status) {
    const int row = blockIdx.x;
    Real* values = a + static_cast<long long>(row) * n;
    for (int column = row + 1 + threadIdx.x; column < n; column += blockDim.x) values[column] = 0;
    if (threadIdx.x == 0 && *status != 0 && row + 1 >= *status) values[row] = 0;
}
