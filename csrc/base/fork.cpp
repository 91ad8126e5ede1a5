#include "base/fork.h"

#include <pthread.h>

namespace pyshard {

std::mutex& shared_state_mutex() {
  // Never destroyed: threads may still run while the process exits.
  static std::mutex* const mutex = [] {
    const auto unlock = [] { shared_state_mutex().unlock(); };
    pthread_atfork([] { shared_state_mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *mutex;
}

}  // namespace pyshard
