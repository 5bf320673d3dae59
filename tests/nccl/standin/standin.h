// What every part of the stand-in shares.
#pragma once
#include <functional>
#include <mutex>

#define API extern "C" __attribute__((visibility("default")))

namespace standin {
using Guard = std::lock_guard<std::mutex>;
using Step = std::function<bool()>;  // polled at the head of its stream, until it returns true
using Work = std::function<Step()>;  // called when it is queued: once, or at each replay of a graph

double now();
long setting(const char* name, long otherwise);
void spin(const std::function<bool()>& until);  // burns CPU, as CUDA's and NCCL's waits do
Step lasting(double seconds);                   // counted from its first poll
// Prints a "STANDIN: " line, which fails any case.
void complain(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Queues a kernel or a copy, or adds it to the stream's capture. Blocks while the queue is full.
int launch(void* stream, Work work);
}  // namespace standin
