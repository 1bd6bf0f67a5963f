#pragma once

#ifndef SPIN
#define SPIN spin
#endif

/* Keeps a function a frame of its own, under its own name. */
#ifdef __clang__
#define FRAME __attribute__((noinline))
#else
#define FRAME __attribute__((noipa))
#endif

/* Uses this much of the calling thread's CPU time. */
void SPIN(long milliseconds);
