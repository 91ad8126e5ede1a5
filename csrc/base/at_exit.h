#pragma once

#include <utility>

namespace pyshard {

// Calls a function however its scope ends.
template <typename Call>
class AtExit {
 public:
  explicit AtExit(Call call) : call_(std::move(call)) {}
  ~AtExit() { call_(); }
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;

 private:
  Call call_;
};

}  // namespace pyshard
