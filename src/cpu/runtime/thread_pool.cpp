#include "cpu/runtime/thread_pool.hpp"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#endif

namespace blocksieve::cpu {
namespace {

constexpr int64_t kMaxThreads = 1024;
// Some tens of microseconds, which is what a wake-up costs.
constexpr double kOperationsPerThread = 1 << 20;

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

// One call of parallel_for. It lives on the caller's stack.
class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(&task) {
    std::fegetenv(&float_environment_);
  }

  void work() noexcept {
    try {
      for (int64_t index = next_++; index < count_; index = next_++) (*task_)(index);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  // A caller may flush denormals to zero, and a result must not depend on which thread computed it.
  void help() noexcept {
    std::fesetenv(&float_environment_);
    work();
  }

  void throw_if_failed() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  int64_t count_;
  const std::function<void(int64_t)>* task_;
  std::fenv_t float_environment_{};
  std::atomic<int64_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

class Pool {
 public:
  // The caller works too, and waits only for helpers that have joined: a busy pool delays nobody.
  void run(Job& job, int helpers) {
    Offer offer{.job = &job, .vacancies = helpers, .working = 0, .helpers_left = {}};
    std::unique_lock lock(mutex_);
    grow(helpers);
    offers_.push_back(&offer);
    const bool wants_all = helpers >= workers_;
    lock.unlock();
    if (wants_all) {
      offer_made_.notify_all();
    } else {
      for (int helper = 0; helper < helpers; ++helper) offer_made_.notify_one();
    }

    job.work();

    lock.lock();
    std::erase(offers_, &offer);
    offer.helpers_left.wait(lock, [&] { return offer.working == 0; });
  }

 private:
  struct Offer {
    Job* job;
    int vacancies;
    int working;
    std::condition_variable helpers_left;
  };

  void grow(int workers) {
    for (; workers_ < workers; ++workers_) {
      try {
        std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        return;  // The system allows no more threads; those that exist do the work.
      }
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      offer_made_.wait(lock, [this] { return !offers_.empty(); });
      Offer& offer = *offers_.front();
      if (--offer.vacancies == 0) offers_.erase(offers_.begin());
      ++offer.working;
      lock.unlock();
      offer.job->help();
      lock.lock();
      if (--offer.working == 0) offer.helpers_left.notify_one();
    }
  }

  std::mutex mutex_;  // guards the members below, and every Offer
  std::condition_variable offer_made_;
  std::vector<Offer*> offers_;  // those with a vacancy
  int workers_ = 0;
};

// Never destroyed, so that exit waits for no thread.
std::atomic<Pool*> current_pool = nullptr;

#ifndef _WIN32
// The child of a fork has none of the pool's threads, and may have its mutex locked: it abandons that pool.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
#endif

// Takes no lock, which a fork could leave held.
Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int threads_for(const Context& context, double operations) {
  const double worthwhile = operations / kOperationsPerThread;
  if (worthwhile < 2) return 1;
  const int64_t allowed = std::min<int64_t>(context.threads == 0 ? usable_cores() : context.threads, kMaxThreads);
  return static_cast<int>(std::min(worthwhile, static_cast<double>(allowed)));
}

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  Job job(count, task);
  const auto helpers = static_cast<int>(std::min<int64_t>(threads, count) - 1);
  if (helpers > 0) {
    pool().run(job, helpers);
  } else {
    job.work();
  }
  job.throw_if_failed();
}

}  // namespace blocksieve::cpu
