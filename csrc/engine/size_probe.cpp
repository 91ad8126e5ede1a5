#include "engine/probe.h"
#include "image/codecs/headers.h"

namespace pyshard::engine {
namespace {

class SizeProbe final : public Probe {
 public:
  explicit SizeProbe(bool upright) : upright_(upright) {}

  bool takes_heads() const override { return true; }
  std::optional<Finding> find(std::string_view bytes, bool is_whole) const override {
    const auto size = image::size_in_header(bytes, is_whole, upright_);
    if (!size) return std::nullopt;
    return Finding{std::vector{Finding{int64_t{size->height}}, Finding{int64_t{size->width}}}};
  }

 private:
  bool upright_;
};

}  // namespace

std::shared_ptr<Probe> size_probe(bool exif_orientation) {
  return std::make_shared<SizeProbe>(exif_orientation);
}

}  // namespace pyshard::engine
