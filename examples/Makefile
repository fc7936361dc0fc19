# Builds the examples, in the source tree or from a copy of this folder.
#
#   PREFIX   where authkey is installed; default: the source tree if this is in one, else /usr/local
#   OUT      where the programs go

PREFIX ?= $(if $(wildcard ../include/rdma/fi_ext_authkey.h),..,/usr/local)
OUT ?= .
CFLAGS ?= -O2 -g -Wall -Wextra

PROGRAMS := $(addprefix $(OUT)/,server client simulation viewer)

.PHONY: all clean
.DELETE_ON_ERROR:

all: $(PROGRAMS)

# authkey is a plugin, so there is nothing of it to link.
$(PROGRAMS): $(OUT)/%: %.c common.c common.h $(PREFIX)/include/rdma/fi_ext_authkey.h
	@mkdir -p $(@D)
	$(CC) -I$(PREFIX)/include $(CPPFLAGS) $(CFLAGS) -o $@ $< common.c $(LDFLAGS) -lfabric

clean:
	rm -f $(PROGRAMS)
