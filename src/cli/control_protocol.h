/* What both ends of the control socket share. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "cli/control.h"

#define KYMO_CONTROL_PREFIX "kymo/watch/"
#define KYMO_CONTROL_NAME_SIZE 108

/* This process's name as a recorder. `dir` is absolute, and `target` may be 0. */
void kymo_control_name(const char *dir, pid_t target, char name[KYMO_CONTROL_NAME_SIZE]);

/* Whether the recorder with that name may have this folder and pid; NULL and 0 match any. */
bool kymo_control_name_fits(const char *name, const char *dir, pid_t pid);

/* Fills in the abstract address with this name and returns its length. */
socklen_t kymo_control_address(const char *name, struct sockaddr_un *address);

/* The user at the other end, or -1. */
uid_t kymo_control_peer(int fd);

bool kymo_control_send(int fd, struct json_object *message);

/* NULL if the other end has gone or sent something else. */
struct json_object *kymo_control_receive(int fd);
