SHELL := bash
IN_ENV := . scripts/env.sh &&
# Named for the ROS in use, so that sourcing another one is noticed.
INSTALLED := .venv/installed-$(or $(ROS_DISTRO),wheels)

.PHONY: demo test lint setup clean

demo: setup  ## Replay a generated flight, or BAG=path, through the node and save demo.mp4
	$(IN_ENV) misfit demo --overwrite $(if $(BAG),--bag "$$BAG")

test: lint  ## Run every check
	$(IN_ENV) OMP_NUM_THREADS=1 python -m pytest --numprocesses 2 --dist loadgroup

lint: setup
	$(IN_ENV) ruff check && ruff format --check && mypy && lint-imports

setup: .build/built  ## Install everything into .venv and build the messages

$(INSTALLED): setup.py scripts/setup.sh $(wildcard requirements/*.txt)
	scripts/setup.sh
	touch $@

.build/built: $(INSTALLED) CMakeLists.txt package.xml $(wildcard msg/*.msg) config config/cameras launch
	$(IN_ENV) python -m colcon --log-base .build/log build --paths . --build-base .build/build \
		--install-base .build/install --merge-install --symlink-install \
		--cmake-args --no-warn-unused-cli -DBUILD_TESTING=OFF -DPython3_EXECUTABLE="$$VIRTUAL_ENV/bin/python"
	touch $@

clean:
	rm -rf .venv .build
