#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"

namespace pyshard::bindings {
namespace {

using namespace image;

// Runs a pipeline on pixels that Pillow decoded: height x width x channels.
py::tuple run_on_pixels(const Pipeline& pipeline, const Array<uint8_t>& array, int orientation,
                        uint64_t seed, const py::tuple& slots) {
  const int channels = pipeline.options().channels;
  if (array.ndim() != 3 || array.shape(2) != channels) throw py::value_error("wrong channels");
  check_size(array.shape(0), array.shape(1), pipeline.options());
  const Size size{static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
  const Pixels pixels{const_cast<uint8_t*>(array.data()), size, channels,
                      array.shape(1) * channels};

  std::vector<uint8_t*> out;
  for (const py::handle slot : slots) {
    const std::span<uint8_t> bytes = writable_bytes(slot);
    if (slots.size() != pipeline.shapes().size() ||
        bytes.size() != pipeline.slot_bytes(out.size())) {
      throw py::value_error("the slots do not fit the views");
    }
    out.push_back(bytes.data());
  }
  auto views =
      without_gil([&] { return pipeline.run(*open_pixels(pixels, orientation), seed, out); });
  return py::make_tuple(take_values(views, pipeline), geometry_of(views));
}

void bind_values(py::module_& module) {
  py::native_enum<Interpolation>(module, "Interpolation", "enum.Enum")
      .value("nearest", Interpolation::kNearest)
      .value("bilinear", Interpolation::kBilinear)
      .value("bicubic", Interpolation::kBicubic)
      .value("lanczos", Interpolation::kLanczos)
      .finalize();
  py::native_enum<PassOrder>(module, "PassOrder", "enum.Enum")
      .value("horizontal_first", PassOrder::kHorizontalFirst)
      .value("by_aspect", PassOrder::kByAspect)
      .value("by_shrinkage", PassOrder::kByShrinkage)
      .finalize();
  py::native_enum<PadMode>(module, "PadMode", "enum.Enum")
      .value("constant", PadMode::kConstant)
      .value("edge", PadMode::kEdge)
      .value("reflect", PadMode::kReflect)
      .value("symmetric", PadMode::kSymmetric)
      .finalize();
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
  py::class_<Padding>(module, "Padding").def(py::init<int, int, int, int>());
  py::class_<Format>(module, "Format")
      .def(py::init<Dtype, bool, std::array<float, 3>, std::array<float, 3>>());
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
      .def("run_on_pixels", run_on_pixels);
}

}  // namespace pyshard::bindings
