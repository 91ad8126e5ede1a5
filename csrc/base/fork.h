// Note [Fork]
// A forked child has only the thread that forked. A mutex that another thread held stays locked
// for ever, and joining or waiting for that thread never ends. So state is of two kinds:
//  - What a child goes on using (open files, free buffers) is guarded by shared_state_mutex(),
//    which fork itself takes and releases. Hold it briefly, and never across I/O.
//  - What belongs to threads (pools, jobs) remembers its process with an Origin. A child never
//    locks, waits for or destroys an inherited one; it makes its own.
#pragma once

#include <unistd.h>

#include <mutex>

namespace pyshard {

std::mutex& shared_state_mutex();

class Origin {
 public:
  bool inherited() const { return getpid() != pid_; }

 private:
  pid_t pid_ = getpid();
};

}  // namespace pyshard
