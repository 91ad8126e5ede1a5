#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"

namespace pyshard::bindings {
namespace {

using namespace image;

// Runs a pipeline on pixels that Pillow decoded: height x width x channels.
py::tuple run_on_pixels(const Pipeline& pipeline, const Array<uint8_t>& array, int orientation,
                        uint64_t seed, const py::object& slot) {
  const int channels = pipeline.options().channels;
  if (array.ndim() != 3 || array.shape(2) != channels) throw py::value_error("wrong channels");
  check_size(array.shape(0), array.shape(1), pipeline.options());
  const Size size{static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
  const Pixels pixels{const_cast<uint8_t*>(array.data()), size, channels,
                      array.shape(1) * channels};

  const std::span<uint8_t> out = slot.is_none() ? std::span<uint8_t>() : writable_bytes(slot);
  const auto& fixed = pipeline.shape().size;
  if (!slot.is_none() && (!fixed || out.size() != pipeline.bytes_for(*fixed))) {
    throw py::value_error("the slot does not fit the image");
  }
  Transformed result = without_gil(
      [&] { return pipeline.run(*open_pixels(pixels, orientation), seed, out.data()); });
  return py::make_tuple(take_values(result, pipeline), to_tuple(result.geometry));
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

void bind_steps(py::module_& module) {
  py::class_<Step, StepPtr>(module, "Step").def_property_readonly("draws", &Step::draws);
  module.def("resize", steps::resize);
  module.def("resize_short_side", steps::resize_short_side);
  module.def("center_crop", steps::center_crop);
  module.def("random_crop", steps::random_crop);
  module.def("random_resized_crop", steps::random_resized_crop);
  module.def("random_horizontal_flip", steps::random_horizontal_flip);
  module.def("rgb", steps::rgb);

  module.def("short_side_size", steps::short_side_size);
  module.def("draw_resized_crop", [](Size size, Range scale, Range ratio, uint64_t seed) {
    Random random(seed);
    const Rect rect = steps::draw_resized_crop(size, scale, ratio, random);
    return py::make_tuple(rect.top, rect.left, rect.height, rect.width);
  });
}

}  // namespace

py::tuple to_tuple(const Geometry& geometry) {
  const auto& [stored, crop, flipped] = geometry;
  return py::make_tuple(stored.height, stored.width, crop.top, crop.left, crop.height, crop.width,
                        flipped ? 1 : 0);
}

py::object take_values(Transformed& image, const Pipeline& pipeline) {
  if (image.values.data() == nullptr) return py::none();
  auto owned = std::make_unique<Buffer>(std::move(image.values));
  const py::capsule owner(owned.get(), [](void* buffer) { delete static_cast<Buffer*>(buffer); });
  const auto bytes = static_cast<py::ssize_t>(pipeline.bytes_for(image.size));
  return py::make_tuple(Array<uint8_t>(bytes, owned.release()->data(), owner), image.size.height,
                        image.size.width);
}

void bind_image(py::module_& module) {
  bind_values(module);
  bind_steps(module);
  py::class_<Pipeline, std::shared_ptr<Pipeline>>(module, "Pipeline")
      .def(py::init<DecodeOptions, std::vector<StepPtr>, Format, uint64_t>())
      .def_property_readonly("size", [](const Pipeline& self) { return self.shape().size; })
      .def_property_readonly("channels", [](const Pipeline& self) { return self.shape().channels; })
      .def("check_size", [](const Pipeline& self, int64_t height,
                            int64_t width) { check_size(height, width, self.options()); })
      .def("run_on_pixels", run_on_pixels);
}

}  // namespace pyshard::bindings
