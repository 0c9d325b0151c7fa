// The imaginary machine, as all its processes see it. A "gpu" is nvidia-smi's index.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gpusim {

// An environment variable. An empty one counts as not set.
std::string setting(const char* name, const std::string& otherwise);

// A file in the folder that all processes share.
std::string state_path(const std::string& name);

double now();
void sleep_seconds(double seconds);

std::string machine_name();
int gpu_count();
std::string gpu_name();
size_t gpu_memory();
int gpu_bus(int gpu);
std::array<uint8_t, 16> gpu_uuid_bytes(int gpu);
std::string gpu_uuid(int gpu);

// What file names call a GPU: "3", or "<machine>-3" if the machine has a name.
std::string gpu_label(int gpu);

// The GPU behind each of CUDA's device ordinals.
std::vector<int> visible_gpus();

struct Fault {
  std::string kind;  // "lost", "ecc", "stuck" or "slow"
  double since;
};
std::optional<Fault> fault_of(int gpu);
bool has_fault(int gpu, const std::string& kind);

// Appends a line to the file `contexts`, for tests to read.
void record_context(int gpu);

}  // namespace gpusim
