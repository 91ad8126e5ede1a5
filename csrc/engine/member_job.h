// Runs a field's operation on members that are already in memory.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/error.h"
#include "engine/job.h"
#include "engine/operation.h"

namespace pyshard::engine {

// It borrows the members' bytes and the slots. See Note [Buffer lifetime].
class MemberJob final : public Job {
 public:
  struct Member {
    std::string_view bytes;
    uint64_t seed;
    size_t row;  // In the slots.
  };

  // `slots` is empty, or has room for every row of an operation with one view.
  MemberJob(std::shared_ptr<const FieldOperation> operation, std::vector<Member> members,
            std::span<uint8_t> slots)
      : Job(members.size()),
        operation_(std::move(operation)),
        members_(std::move(members)),
        slots_(slots),
        results_(members_.size()) {
    for (const Member& member : members_) {
      if (slots.empty()) break;
      if (operation_->views() != 1 || member.row >= slots.size() / operation_->slot_bytes(0)) {
        throw std::invalid_argument("the slots do not fit the members");
      }
    }
  }

  // After `wait`. A member that the operation has left to Python is `Missing`.
  std::span<Result> results() { return results_; }

 private:
  void run(size_t task) override {
    const Member& member = members_[task];
    uint8_t* slot = slots_.empty() ? nullptr : &slots_[member.row * operation_->slot_bytes(0)];
    const Input input{
        .bytes = member.bytes, .seed = member.seed, .slots = {&slot, slots_.empty() ? 0U : 1U}};
    try {
      if (auto result = operation_->run(input)) results_[task] = std::move(*result);
    } catch (const DataError& error) {
      results_[task] = Failure{error.what()};
    }
  }

  std::shared_ptr<const FieldOperation> operation_;
  std::vector<Member> members_;
  std::span<uint8_t> slots_;
  std::vector<Result> results_;
};

}  // namespace pyshard::engine
