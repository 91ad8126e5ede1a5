#include "image/steps/steps.h"

#include <pybind11/native_enum.h>

#include "bindings/bindings.h"

namespace pyshard::bindings {
namespace {

using namespace image;

template <Rect (*kDraw)(Size, Range, Range, Random&)>
py::tuple draw_from_seed(Size size, Range scale, Range ratio, uint64_t seed) {
  Random random(seed);
  const Rect rect = kDraw(size, scale, ratio, random);
  return py::make_tuple(rect.top, rect.left, rect.height, rect.width);
}

// `names` are those of all the values, in their order.
template <typename Enum>
void bind_enum(py::module_& module, const char* name, std::initializer_list<const char*> names) {
  py::native_enum<Enum> values(module, name, "enum.Enum");
  for (int number = 0; const char* value : names) values.value(value, static_cast<Enum>(number++));
  values.finalize();
}

void bind_arguments(py::module_& module) {
  bind_enum<Arithmetic>(module, "Arithmetic", {"pillow", "torch_v1", "torch_v2"});
  bind_enum<ErasedWith>(module, "ErasedWith", {"zeros", "random_colour", "noise"});
  bind_enum<Interpolation>(
      module, "Interpolation",
      {"nearest", "nearest_exact", "box", "bilinear", "hamming", "bicubic", "lanczos"});
  bind_enum<Mixing>(module, "Mixing", {"torchvision", "timm", "timm_blended"});
  bind_enum<Operation>(module, "Operation",
                       {"identity", "shear_x", "shear_y", "shift_x", "shift_y", "rotate",
                        "brightness", "saturation", "contrast", "sharpness", "posterize",
                        "solarize", "lift_shadows", "autocontrast", "equalize", "blur"});
  bind_enum<PadMode>(module, "PadMode", {"constant", "edge", "reflect", "symmetric"});
  bind_enum<Placement>(module, "Placement", {"centre", "centre_down", "random"});
  bind_enum<ResizeRule>(module, "ResizeRule",
                        {"horizontal_first", "by_aspect", "by_shrinkage", "torch_bytes",
                         "torch_floats", "float_tensor"});
  py::native_enum<Motion>(module, "Motion", "enum.Flag")
      .value("none", Motion::kNone)
      .value("resize", Motion::kResize)
      .value("crop", Motion::kCrop)
      .value("pad", Motion::kPad)
      .value("mirror", Motion::kMirror)
      .value("warp", Motion::kWarp)
      .value("random", Motion::kRandom)
      .value("unknown", Motion::kUnknown)
      .finalize();
  py::class_<Amount>(module, "Amount")
      .def(py::init<std::vector<double>, double, double, double, bool, bool, bool, double, Range,
                    std::optional<double>>());
  py::class_<Jitter>(module, "Jitter").def(py::init<double, Range, bool>());
  py::class_<Padding>(module, "Padding").def(py::init<int, int, int, int>());
  py::class_<Resizing>(module, "Resizing").def(py::init<Interpolation, ResizeRule>());
  py::class_<Style>(module, "Style")
      .def(py::init<Arithmetic, Interpolation, std::optional<Colour>>());
}

}  // namespace

void bind_steps(py::module_& module) {
  bind_arguments(module);
  py::class_<Step, StepPtr>(module, "Step")
      .def_property_readonly("draws", &Step::draws)
      .def_property_readonly("motion", &Step::motion)
      .def("size_after",
           [](const Step& step, Size size) { return step.shape_after({size, 3}).size; });

  module.def("aug_mix", steps::aug_mix);
  module.def("choose", steps::choose);
  module.def("color_jitter", steps::color_jitter);
  module.def("crop", [](int top, int left, int height, int width) {
    return steps::crop({top, left, height, width});
  });
  module.def("crop_or_pad", steps::crop_or_pad);
  module.def("either", steps::either);
  module.def("erase_several", steps::erase_several);
  module.def("fixed_operation", steps::fixed_operation);
  module.def("gaussian_blur", steps::gaussian_blur);
  module.def("grayscale", steps::grayscale);
  module.def("operation", steps::operation);
  module.def("orient", steps::orient);
  module.def("padding", steps::padding);
  module.def("random_affine", steps::random_affine);
  module.def("random_area_crop", steps::random_area_crop);
  module.def("random_crop", steps::random_crop);
  module.def("random_erasing", steps::random_erasing);
  module.def("random_horizontal_flip", steps::random_horizontal_flip);
  module.def("random_perspective", steps::random_perspective);
  module.def("random_resized_crop", steps::random_resized_crop);
  module.def("random_rotation", steps::random_rotation);
  module.def("random_shortest_size", steps::random_shortest_size);
  module.def("random_vertical_flip", steps::random_vertical_flip);
  module.def("resize", steps::resize);
  module.def("resize_keep_ratio", steps::resize_keep_ratio);
  module.def("resize_short_side", steps::resize_short_side);
  module.def("resize_to_bucket", steps::resize_to_bucket);
  module.def("resize_to_patch_range", steps::resize_to_patch_range);
  module.def("resize_to_patches", steps::resize_to_patches);
  module.def("random_channel_order", steps::random_channel_order);
  module.def("random_zoom_out", steps::random_zoom_out);
  module.def("rgb", steps::rgb);
  module.def("scale_jitter", steps::scale_jitter);
  module.def("trim", steps::trim);

  module.def("covering_size", steps::covering_size);
  module.def("nearest_shape", steps::nearest_shape);
  module.def("short_side_size", steps::short_side_size);
  module.def("draw_resized_crop", draw_from_seed<steps::draw_resized_crop>);
  module.def("draw_erased", draw_from_seed<steps::draw_erased>);
}

}  // namespace pyshard::bindings
