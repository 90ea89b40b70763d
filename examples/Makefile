# make -f examples/Makefile
# qbuild decides what to rebuild. Its depfile spares Make even that when no file that it read has changed.
QBUILD ?= qbuild
RECIPE ?= recipes/minilm.toml
OUT ?= out/make

models.tar: $(OUT).stamp
	tar -cf $@ -C $(OUT) .

# The target is a stamp, because qbuild leaves outputs untouched when their bytes stay the same.
$(OUT).stamp:
	$(QBUILD) $(RECIPE) --out $(OUT) --depfile $(OUT).d --depfile-target $@
	touch $@

-include $(OUT).d
