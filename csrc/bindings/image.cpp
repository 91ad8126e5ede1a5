#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "bindings/jobs.h"
#include "engine/pixel_job.h"

namespace pyshard::bindings {
namespace {

using namespace image;

struct PixelHandle final : JobHandle {
  using JobHandle::JobHandle;
};

// `array` is height x width x channels. `owners` are those of the slots' memory.
std::unique_ptr<PixelHandle> make_pixel_job(const std::shared_ptr<Pipeline>& pipeline,
                                            const Array<uint8_t>& array, int orientation,
                                            uint64_t seed, const py::tuple& slots,
                                            const py::object& owners) {
  const int channels = array.ndim() == 3 ? static_cast<int>(array.shape(2)) : 0;
  if ((channels == 4 ? 3 : channels) != pipeline->options().channels) {
    throw py::value_error("wrong channels");
  }
  check_size(array.shape(0), array.shape(1), pipeline->options());
  const Size size{static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
  const Pixels pixels{const_cast<uint8_t*>(array.data()), size, channels,
                      array.shape(1) * channels};
  std::vector<std::span<uint8_t>> spans;
  for (const py::handle slot : slots) spans.push_back(writable_bytes(slot));
  return std::make_unique<PixelHandle>(
      std::make_shared<engine::PixelJob>(pipeline, pixels, orientation, seed, spans),
      py::make_tuple(array, slots, owners));
}

py::tuple run_on_pixels(const std::shared_ptr<Pipeline>& pipeline, const Array<uint8_t>& array,
                        int orientation, uint64_t seed, const py::tuple& slots) {
  const auto handle = make_pixel_job(pipeline, array, orientation, seed, slots, py::none());
  auto& job = handle->as<engine::PixelJob>();
  without_gil([&] { job.work(); });
  job.check();
  return py::make_tuple(take_values(job.views(), *pipeline), geometry_of(job.views()));
}

void bind_values(py::module_& module) {
  py::native_enum<Dtype>(module, "Dtype", "enum.Enum")
      .value("uint8", Dtype::kUint8)
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .finalize();
  py::class_<Size>(module, "Size")
      .def(py::init<int, int>())
      .def_readonly("height", &Size::height)
      .def_readonly("width", &Size::width);
  py::class_<Format>(module, "Format").def(py::init<Dtype, bool, Values, Values, bool>());
  py::class_<DecodeOptions>(module, "DecodeOptions")
      .def(py::init<int, bool, std::optional<Colour>, double, int64_t>());
}

}  // namespace

py::list geometry_of(const std::vector<Transformed>& views) {
  py::list rows;
  for (const Transformed& view : views) {
    const auto& [stored, crop, flipped] = view.geometry;
    rows.append(py::make_tuple(stored.height, stored.width, crop.top, crop.left, crop.height,
                               crop.width, flipped ? 1 : 0));
  }
  return rows;
}

py::object take_values(std::vector<Transformed>& views, const Pipeline& pipeline) {
  if (views.front().values.data() == nullptr) return py::bool_(true);
  py::list all;
  for (auto& [geometry, size, values] : views) {
    auto owned = std::make_unique<Buffer>(std::move(values));
    const py::capsule owner(owned.get(), [](void* buffer) { delete static_cast<Buffer*>(buffer); });
    const auto bytes = static_cast<py::ssize_t>(pipeline.bytes_for(all.size(), size));
    all.append(py::make_tuple(Array<uint8_t>(bytes, owned.release()->data(), owner), size.height,
                              size.width));
  }
  return all;
}

void bind_image(py::module_& module) {
  bind_values(module);
  bind_steps(module);
  py::class_<View>(module, "View").def(py::init<Steps, Format>());
  py::class_<Shape>(module, "Shape")
      .def_readonly("size", &Shape::size)
      .def_readonly("channels", &Shape::channels);
  py::class_<Pipeline, std::shared_ptr<Pipeline>>(module, "Pipeline")
      .def(py::init<DecodeOptions, Steps, std::vector<View>, uint64_t>())
      .def_property_readonly("shapes", &Pipeline::shapes, py::return_value_policy::copy)
      .def("check_size", [](const Pipeline& self, int64_t height,
                            int64_t width) { check_size(height, width, self.options()); })
      .def("shapes_from", &Pipeline::shapes_from)
      .def("run_on_pixels", run_on_pixels);
}

void bind_pixel_job(py::module_& module) {
  py::class_<PixelHandle, JobHandle>(module, "PixelJob").def(py::init(&make_pixel_job));
}

}  // namespace pyshard::bindings
