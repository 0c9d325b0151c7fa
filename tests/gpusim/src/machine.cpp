// The machine's settings and faults. bin/nvidia-smi reads the same, and must agree.

#include "machine.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

namespace gpusim {

std::string setting(const char* name, const std::string& otherwise) {
  const char* value = getenv(name);
  return value && *value ? value : otherwise;
}

std::string state_path(const std::string& name) {
  return setting("GPUSIM_STATE", ".") + "/" + name;
}

std::string machine_name() { return setting("GPUSIM_MACHINE", ""); }
int gpu_count() { return std::stoi(setting("GPUSIM_GPUS", "4")); }
std::string gpu_name() { return setting("GPUSIM_MODEL", "NVIDIA A100-SXM4-40GB"); }
size_t gpu_memory() { return std::stoull(setting("GPUSIM_MEMORY_MIB", "40960")) << 20; }
int gpu_bus(int gpu) { return 0x10 + gpu; }

// The GPU's index is the first byte, and a hash of the machine's name the last four.
std::array<uint8_t, 16> gpu_uuid_bytes(int gpu) {
  uint32_t hash = 0;
  for (unsigned char letter : machine_name()) hash = hash * 31 + letter;
  std::array<uint8_t, 16> bytes = {uint8_t(gpu)};
  for (int at = 15; hash; at--, hash >>= 8) bytes[at] = hash;
  return bytes;
}

std::string gpu_uuid(int gpu) {
  std::string text = "GPU-";
  for (int at = 0; uint8_t byte : gpu_uuid_bytes(gpu)) {
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", byte);
    if (at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    text += digits;
    at++;
  }
  return text;
}

std::string gpu_label(int gpu) {
  return (machine_name().empty() ? "" : machine_name() + "-") + std::to_string(gpu);
}

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::optional<Fault> fault_of(int gpu) {
  std::string path = state_path("fault-" + gpu_label(gpu)), kind;
  struct stat file;
  if (stat(path.c_str(), &file) != 0 || !(std::ifstream(path) >> kind)) return std::nullopt;
  return Fault{kind, file.st_mtim.tv_sec + file.st_mtim.tv_nsec * 1e-9};
}

bool has_fault(int gpu, const std::string& kind) {
  auto fault = fault_of(gpu);
  return fault && fault->kind == kind;
}

// The one GPU that an entry of CUDA_VISIBLE_DEVICES names, by index or by the start of its UUID.
static std::optional<int> gpu_named(const std::string& entry) {
  std::vector<int> matches;
  for (int gpu = 0; gpu < gpu_count(); gpu++) {
    bool by_uuid = entry.starts_with("GPU-") && gpu_uuid(gpu).starts_with(entry);
    if ((by_uuid || entry == std::to_string(gpu)) && !has_fault(gpu, "lost"))
      matches.push_back(gpu);
  }
  return matches.size() == 1 ? std::optional(matches[0]) : std::nullopt;
}

std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int gpu = 0; gpu < gpu_count(); gpu++)
      if (!has_fault(gpu, "lost")) gpus.push_back(gpu);
    return gpus;
  }
  std::istringstream entries(chosen);
  for (std::string entry; getline(entries >> std::ws, entry, ',');) {
    auto gpu = gpu_named(entry);
    if (!gpu) break;  // a bad entry ends the list
    if (std::ranges::count(gpus, *gpu)) return {};
    gpus.push_back(*gpu);
  }
  return gpus;
}

void record_context(int gpu) {
  int file = open(state_path("contexts").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (file < 0) return;
  dprintf(file, "time=%.3f pid=%d thread=%d rank=%s gpu=%d machine=%s\n", now(), getpid(), gettid(),
          setting("RANK", "-").c_str(), gpu, machine_name().c_str());
  close(file);
}

}  // namespace gpusim
