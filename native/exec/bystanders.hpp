// The CPU time of the threads that work for no task: the program's, and the runtime's own helpers.
#pragma once

#include <time.h>

#include <mutex>
#include <vector>

namespace starloom {

clockid_t clock_of_this_thread();  // of its CPU time
// Zero once that thread has ended, and on systems other than Linux.
double cpu_seconds(clockid_t clock);

// Libraries don't say which threads are theirs. They get what is left of the process's time after
// the workers' and this. Any thread may call it.
class Bystanders {
  public:
    void add(int native_id);
    void add_this_thread();
    // So far. A thread that has ended counts with its last reading.
    double seconds();

  private:
    struct Thread {
        clockid_t clock;
        double seconds;
    };

    double read_all();

    std::mutex mutex_;
    std::vector<Thread> threads_;
    double ended_s_ = 0;
};

}  // namespace starloom
