#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "order/packing.h"
#include "order/permutation.h"
#include "order/share.h"

namespace pyshard::bindings {
namespace {

using order::Pick;
using order::Share;

template <typename T>
Array<T> gather(const std::vector<Pick>& picks, T Pick::* member) {
  Array<T> values(static_cast<py::ssize_t>(picks.size()));
  T* out = values.mutable_data();
  for (const Pick& pick : picks) *out++ = pick.*member;
  return values;
}

py::tuple picks(const Share& share, int64_t first, int64_t count) {
  const std::vector<Pick> all = share.picks(first, count);
  return py::make_tuple(gather(all, &Pick::sample), gather(all, &Pick::position),
                        gather(all, &Pick::draw_seed), gather(all, &Pick::valid));
}

Array<int64_t> windows(const Share& share, int64_t first, int64_t count) {
  const std::vector<int64_t> all = share.windows(first, count);
  return Array<int64_t>(std::ssize(all), all.data());
}

Array<int64_t> permute(uint64_t size, uint64_t seed, const Array<int64_t>& positions) {
  const order::Permutation permutation(size, seed);
  Array<int64_t> samples(positions.size());
  int64_t* out = samples.mutable_data();
  for (const int64_t position : std::span(positions.data(), positions.size())) {
    if (static_cast<uint64_t>(position) >= size) throw py::index_error("no such position");
    *out++ = static_cast<int64_t>(permutation(position));
  }
  return samples;
}

py::tuple pack(const Array<int64_t>& lengths, int64_t budget, std::optional<uint64_t> seed) {
  const std::span all(lengths.data(), lengths.size());
  const auto [members, sizes] = without_gil([&] { return order::pack(all, budget, seed); });
  return py::make_tuple(Array<int64_t>(std::ssize(members), members.data()),
                        Array<int64_t>(std::ssize(sizes), sizes.data()));
}

// Atomic, also between processes that share the array's memory.
bool compare_exchange(Array<int64_t>& words, py::ssize_t i, int64_t expected, int64_t desired) {
  return __atomic_compare_exchange_n(&words.mutable_at(i), &expected, desired, false,
                                     __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

}  // namespace

void bind_order(py::module_& module) {
  using py::arg;
  module.def("draw_seed", order::draw_seed);
  module.def("draw_seeds", py::vectorize(order::draw_seed));
  module.def("pack", pack);
  module.def("permute", permute);
  module.def("compare_exchange", compare_exchange, arg().noconvert(), arg(), arg(), arg());

  py::class_<Share>(module, "Share")
      .def(py::init([](int64_t dataset_size, int64_t epoch_size, bool shuffle, uint64_t seed,
                       bool drop_last, int64_t batch_size, int64_t rank, int64_t world_size,
                       uint64_t epoch, int64_t consumed,
                       std::optional<std::array<int64_t, 3>> blocks,
                       const std::vector<std::array<int64_t, 2>>& sources,
                       const py::tuple& sample_weights, int64_t repeats, bool version_1_weights) {
             order::Settings settings{dataset_size, epoch_size, shuffle, seed,
                                      drop_last,    batch_size, rank,    world_size};
             if (blocks) settings.blocks = order::Blocks{(*blocks)[0], (*blocks)[1], (*blocks)[2]};
             for (const auto& [size, weight] : sources) settings.sources.push_back({size, weight});
             for (const py::handle weights : sample_weights) {
               if (!Array<int64_t>::check_(weights)) throw py::type_error("weights are int64");
               const auto ends = py::reinterpret_borrow<Array<int64_t>>(weights);
               settings.sample_weights.emplace_back(ends.data(), ends.size());
             }
             settings.repeats = repeats;
             settings.version_1_weights = version_1_weights;
             return Share(settings, epoch, consumed);
           }),
           arg("dataset_size"), arg("epoch_size"), arg("shuffle"), arg("seed"), arg("drop_last"),
           arg("batch_size"), arg("rank"), arg("world_size"), arg("epoch"), arg("consumed"),
           arg("blocks") = py::none(), arg("sources") = py::tuple(),
           arg("sample_weights") = py::tuple(), arg("repeats") = 1,
           arg("version_1_weights") = false, py::keep_alive<1, 14>())
      .def_property_readonly("samples", &Share::samples)
      .def_property_readonly("steps", &Share::steps)
      .def("consumed_after", &Share::consumed_after)
      .def("picks", picks)
      .def("windows", windows);
}

}  // namespace pyshard::bindings
