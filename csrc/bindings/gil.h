#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace pyshard::bindings {

// Releases the GIL for its lifetime.
//
// Before 3.14, Python ends a daemon thread that asks for the GIL during finalisation, by unwinding
// its stack. Through a destructor that aborts the process. So such a thread sleeps here instead,
// as it would in later versions.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

template <typename Work>
auto without_gil(Work work) {
  const WithoutGil released;
  return work();
}

}  // namespace pyshard::bindings
