// Finds a member without reading it, for fields that read only parts of large files.
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "engine/member_reader.h"
#include "engine/read_spec.h"

namespace pyshard::bindings {
namespace {

struct Member {
  std::shared_ptr<const index::Index> index;
  size_t shard;
  size_t source;
  tar::Extent extent;
};

std::optional<Member> find_member(std::shared_ptr<index::Index> index, int64_t sample,
                                  index::Sources sources) {
  if (sample < 0 || sample >= index->size()) throw py::index_error("no such sample");
  const engine::ReadSpec spec{std::move(index), {{std::move(sources), nullptr}}};
  return without_gil([&]() -> std::optional<Member> {
    const auto located = spec.index->locate(sample);
    const auto found = spec.members_of(located);
    if (found.empty()) return std::nullopt;
    return Member{spec.index, located.shard, found[0].match.source, found[0].extent};
  });
}

py::bytes read_shard(const Member& member, uint64_t begin, uint64_t end) {
  if (begin > end || end > member.extent.offset + member.extent.size) {
    throw py::index_error("the range is outside the member");
  }
  py::bytes bytes(nullptr, end - begin);
  char* out = PyBytes_AS_STRING(bytes.ptr());
  const engine::Range range{begin, end, 0};
  without_gil([&] { engine::read_ranges(*member.index, member.shard, {&range, 1}, out); });
  return bytes;
}

}  // namespace

void bind_member(py::module_& module) {
  py::class_<Member>(module, "Member")
      .def_readonly("shard", &Member::shard)
      .def_readonly("source", &Member::source)
      .def_property_readonly("offset", [](const Member& self) { return self.extent.offset; })
      .def_property_readonly("size", [](const Member& self) { return self.extent.size; })
      .def_property_readonly(
          "is_local", [](const Member& self) { return !self.index->shard(self.shard).is_remote(); })
      .def("read_shard", read_shard)
      .def("check_header", [](const Member& self, const py::bytes& header) {
        engine::checked_member(*self.index, self.shard, self.extent, header);
      });
  module.def("find_member", find_member);
}

}  // namespace pyshard::bindings
